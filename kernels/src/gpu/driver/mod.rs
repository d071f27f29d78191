//! All that differs between a real GPU and the emulator.

#![allow(unsafe_code)]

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

    /// Makes launches into one that can be run again and again. `None` if that is switched off.
    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>>;
}

pub trait Graph: Send {
    fn replay(&self) -> Result<()>;
}

pub const ALIGNMENT: usize = 256;

#[derive(Clone)]
pub struct Properties {
    pub name: String,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
}

#[derive(Clone, PartialEq)]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [u32; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<u8>,
}
