//! All that differs between NVIDIA's GPUs, Apple's and the emulator.

#![allow(unsafe_code)]

#[cfg(feature = "metal")]
pub mod apple;
#[cfg(feature = "emulator")]
pub mod emulator;
#[cfg(feature = "emulator")]
pub mod linked;
#[cfg(feature = "cuda")]
mod nccl;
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

    /// Whether all launches have ended, without waiting. Only asked of ranks.
    fn is_idle(&self) -> Result<bool> {
        Ok(true)
    }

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
    /// Only Hopper has.
    pub has_warpgroups: bool,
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

/// The arguments of a launch that is no kernel of ours: it adds up some floats of every rank.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Sum {
    pub from: u64,
    pub to: u64,
    pub floats: u64,
}

impl Launch {
    pub const SUM: &str = "sum of ranks";
    /// Marks where a step waits for the host. No driver is given one.
    pub const INTERLUDE: &str = "interlude";

    pub fn other(name: &'static str, args: &[u8]) -> Self {
        Self { kernel: name, grid: [0; 3], threads: 0, shared_bytes: 0, args: args.to_vec() }
    }

    #[cfg(any(feature = "cuda", feature = "emulator"))]
    pub fn as_sum(&self) -> Option<Sum> {
        (self.kernel == Self::SUM).then(|| bytemuck::pod_read_unaligned(&self.args))
    }
}
