//! Decides what each step computes, which pages and slots that uses, and what stays cached.
//!
//! A pure state machine: it has no tensors, clock, threads or I/O. There are no prefill and decode phases either.
//! A sequence has tokens *known* and tokens *computed*, and each step spends one budget on closing those gaps.

mod admission;
mod key;
mod limits;
mod pages;
mod plan;
mod recent;
mod scheduler;
mod sequence;
mod sharing;

pub use key::{CacheScope, Mark};
pub use limits::Limits;
pub use plan::{Chunk, Next, PageId, Plan, Progress, Readiness, SequenceId};
pub use scheduler::{DoesNotFit, Scheduler};
