//! Memory for weights and caches, and for results that several threads write at once.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

const REGION_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

/// Carves long-lived buffers from large mappings, so that even small matrices lie on huge pages.
#[derive(Default)]
pub struct Arena {
    /// The newest mapping, and how much of it is handed out.
    current: Mutex<Option<(Arc<MmapRaw>, usize)>>,
}

impl Arena {
    /// Zeroed, aligned to a cache line, and not resident until it is written.
    pub fn alloc<T: Pod>(&self, len: usize) -> std::io::Result<Buffer<T>> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes = len.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_next_multiple_of(CACHE_LINE));
        let bytes = bytes.ok_or(std::io::ErrorKind::OutOfMemory)?;
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let (region, offset) = match current.take() {
            Some((region, used)) if region.len() - used >= bytes => (region, used),
            _ => (Arc::new(map(bytes.max(REGION_BYTES))?), 0),
        };
        *current = Some((Arc::clone(&region), offset + bytes));
        Ok(Buffer { region, offset, len, element: PhantomData })
    }
}

fn map(bytes: usize) -> std::io::Result<MmapRaw> {
    let region = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    // Only a hint: a kernel without huge pages refuses it.
    #[cfg(target_os = "linux")]
    let _ = region.advise(memmap2::Advice::HugePage);
    Ok(region.into())
}

pub struct Buffer<T> {
    region: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    fn start(&self) -> *mut T {
        self.region.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave this aligned range to this buffer alone, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the buffer is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

/// A slice whose elements are shared out among threads by a rule that the borrow checker can't see.
pub struct Scatter<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&mut [T]` whose users promise not to overlap.
unsafe impl<T: Send> Sync for Scatter<'_, T> {}

impl<'a, T: Copy> Scatter<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other thread may write these elements.
    #[inline(always)]
    pub unsafe fn write(&self, at: usize, values: &[T]) {
        assert!(at <= self.len && values.len() <= self.len - at);
        // SAFETY: in bounds, and the caller's alone.
        unsafe { self.start.add(at).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }

    /// # Safety
    /// The elements must be initialized, and nothing else may use them while they are borrowed.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn borrow(&self, at: usize, len: usize) -> &mut [T] {
        assert!(at <= self.len && len <= self.len - at);
        // SAFETY: in bounds, and the caller's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}

/// A result that tasks fill piece by piece. Zeroing it first would cost a few percent of a prefill.
pub struct Canvas<T: 'static> {
    storage: Vec<T>,
    scatter: Scatter<'static, T>,
}

impl<T: Copy> Canvas<T> {
    pub fn new(len: usize) -> Self {
        let mut storage = Vec::with_capacity(len);
        Self { scatter: Scatter { start: storage.as_mut_ptr(), len, borrow: PhantomData }, storage }
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(mut self) -> Vec<T> {
        // SAFETY: within the capacity, and initialized by the caller's promise.
        unsafe { self.storage.set_len(self.scatter.len) };
        self.storage
    }
}

impl<T: 'static> Deref for Canvas<T> {
    type Target = Scatter<'static, T>;

    fn deref(&self) -> &Self::Target {
        &self.scatter
    }
}

/// Gives the system the pages that hold only freed memory. glibc keeps those, in each of its many heaps, so a process
/// with many threads would otherwise grow to the sum of the most that each has ever held.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is its signature in glibc, where any thread may call it at any time.
        unsafe extern "C" {
            safe fn malloc_trim(kept_bytes: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
