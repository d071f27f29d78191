//! The hot operations of a transformer, and the memory that they work on.
//!
//! A model asks a [`Backend`] to turn loaded weights into operations, then calls those on [`Rows`].
//! [`Reference`] defines each operation in plain candle; every other back end is tested against it.

mod accelerator;
mod backend;
mod batch;
pub mod check;
mod cpu;
mod device;
#[cfg(gpu)]
mod gpu;
mod ops;
mod ranks;
mod reference;
mod rows;
mod weights;

pub use accelerator::{Accelerator, Activity, Drawn, LATE_TOKENS, Pipeline, Turn};
pub use backend::{Backend, Capacity};
pub use batch::{Batch, PAGE_TOKENS, PageTable, Place, Span};
pub use cpu::{Isa, quantize, release_freed_memory};
pub use device::Device;
#[cfg(feature = "emulator")]
pub use gpu::Chip;
pub use ops::*;
pub use ranks::{Alarm, Collective, Rank, Ranks};
pub use reference::Reference;
pub use rows::Rows;
pub use weights::{Bits, Grouped, Levels, Weights};
