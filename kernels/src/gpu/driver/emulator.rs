//! Runs the kernels' own sources on the CPU, through `gpu/emulator`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use candle_core::{Context, Error, Result, bail};
use memmap2::MmapMut;

use super::{Driver, Graph, Launch, Properties};
use crate::gpu::abi::Address;
use crate::gpu::lock;

const MEMORY_BYTES: usize = 1 << 30;
/// What memory holds before it is written: NaN in every float format, and -1 as an index.
const POISON: u8 = 0xff;
/// Poisoned bytes after each allocation, which must be the same when it is freed.
const FENCE: usize = 4096;

unsafe extern "C" {
    fn tallow_emulate(
        name: *const c_char,
        grid: &[u32; 3],
        shared_bytes: usize,
        args: *const u8,
        args_bytes: usize,
        backwards: bool,
    ) -> *const c_char;
}

pub struct Emulator {
    backwards: bool,
    allocations: Mutex<BTreeMap<Address, MmapMut>>,
}

struct Recording {
    launches: Vec<Launch>,
    backwards: bool,
}

impl Emulator {
    pub fn new(backwards: bool) -> Self {
        Self { backwards, allocations: Mutex::default() }
    }

    fn with_bytes(&self, address: Address, len: usize, access: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut allocations = lock(&self.allocations);
        let (start, memory) = allocations.range_mut(..=address).next_back().context("a copy outside all memory")?;
        let (offset, size) = ((address.0 - start.0) as usize, memory.len() - FENCE);
        access(memory[..size].get_mut(offset..offset + len).context("a copy past the end of an allocation")?);
        Ok(())
    }
}

impl Driver for Emulator {
    /// As small as a GPU can be, so that small shapes take the paths of large ones.
    fn properties(&self) -> Properties {
        Properties { name: "the CUDA emulator".into(), multiprocessors: 4, shared_bytes: 99 << 10 }
    }

    fn free_memory(&self) -> Result<u64> {
        let used = lock(&self.allocations).values().map(|memory| memory.len()).sum();
        Ok(MEMORY_BYTES.saturating_sub(used) as u64)
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        if bytes as u64 > self.free_memory()? {
            bail!("out of memory");
        }
        let mut memory = MmapMut::map_anon(bytes + FENCE)?;
        memory.fill(POISON);
        let address = Address(memory.as_mut_ptr().expose_provenance() as u64);
        lock(&self.allocations).insert(address, memory);
        Ok(address)
    }

    fn free(&self, address: Address) {
        let memory = lock(&self.allocations).remove(&address);
        let is_intact = |memory: MmapMut| memory[memory.len() - FENCE..].iter().all(|&byte| byte == POISON);
        assert!(memory.is_some_and(is_intact), "a kernel wrote past the end of an allocation");
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.with_bytes(to, bytes.len(), |memory| memory.copy_from_slice(bytes))
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.with_bytes(from, bytes.len(), |memory| bytes.copy_from_slice(memory))
    }

    fn run(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| emulate(launch, self.backwards))
    }

    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        Ok(Some(Box::new(Recording { launches: launches.to_vec(), backwards: self.backwards })))
    }
}

impl Graph for Recording {
    fn replay(&self) -> Result<()> {
        self.launches.iter().try_for_each(|launch| emulate(launch, self.backwards))
    }
}

fn emulate(Launch { kernel, grid, shared_bytes, args, .. }: &Launch, backwards: bool) -> Result<()> {
    let name = CString::new(*kernel).map_err(Error::wrap)?;
    // SAFETY: the size of the arguments is checked there, and the addresses in them are of live allocations, which
    // the back end has sized for the shapes that it checked.
    let fault = unsafe { tallow_emulate(name.as_ptr(), grid, *shared_bytes, args.as_ptr(), args.len(), backwards) };
    if fault.is_null() {
        return Ok(());
    }
    // SAFETY: a fault is a string literal.
    bail!("in kernel {kernel}: {}", unsafe { CStr::from_ptr(fault) }.to_string_lossy())
}
