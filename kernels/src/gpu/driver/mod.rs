//! All that differs between NVIDIA's GPUs, Apple's and the emulator.

#![allow(unsafe_code)]

#[cfg(feature = "metal")]
pub mod apple;
#[cfg(feature = "emulator")]
pub mod emulator;
#[cfg(feature = "cuda")]
pub mod nvidia;

use candle_core::Result;

use super::abi::Address;

/// Launches run in the order of the calls, while the host goes on. Copying and freeing wait for them.
pub trait Driver: Send + Sync + 'static {
    fn properties(&self) -> Properties;

    fn free_memory(&self) -> Result<u64>;

    /// Aligned to [`ALIGNMENT`], and holding anything.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    fn free(&self, address: Address);

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()>;

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()>;

    fn run(&self, launches: &[Launch]) -> Result<()>;

    /// Makes launches into one that can be run again and again. `None` if the device can't, or that is switched off.
    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>>;
}

pub trait Graph: Send {
    fn replay(&self) -> Result<()>;
}

pub const ALIGNMENT: usize = 256;

/// Which folder of `kernels/gpu` a device's kernels were built with.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "a build may have only one")]
pub enum Language {
    Cuda,
    Metal,
}

#[derive(Clone)]
pub struct Properties {
    pub name: String,
    pub language: Language,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
}

impl Properties {
    /// As the kernels' `COPIES_AHEAD`, on which their use of shared memory depends.
    pub fn copies_ahead(&self) -> bool {
        self.language == Language::Cuda
    }

    /// How many a thread can have.
    pub fn registers(&self) -> usize {
        match self.language {
            Language::Cuda => 255,
            Language::Metal => 128,
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [u32; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<u8>,
}

/// The allocation that has `len` bytes at `address`, and where in it they start.
#[cfg(any(feature = "metal", feature = "emulator"))]
fn locate<T>(
    allocations: &mut std::collections::BTreeMap<Address, T>,
    (address, len): (Address, usize),
    size: impl Fn(&T) -> usize,
) -> Result<(&mut T, usize)> {
    let found = allocations.range_mut(..=address).next_back();
    match found.map(|(start, memory)| (memory, (address.0 - start.0) as usize)) {
        Some((memory, offset)) if offset + len <= size(memory) => Ok((memory, offset)),
        _ => candle_core::bail!("a copy is not within one allocation"),
    }
}
