//! What an engine needs of a device that has its own memory, and computes while the host does something else.

use std::sync::Arc;

use candle_core::Result;
use tallow_sampler::{Request, Sample};

use crate::{Experts, Rows};

/// Token ids from here up stand for tokens that the step before is still choosing. [`Turn::submit`] is told them.
pub const LATE_TOKENS: u32 = 1 << 31;

/// What came of a [`Request`].
pub type Drawn = std::result::Result<Sample, tallow_sampler::Error>;

/// Its operations share one queue, so threads that use it at once must each take a [`Turn`].
pub trait Accelerator: Send + Sync {
    fn name(&self) -> &str;

    /// How many rows a step should have at most.
    fn step_tokens(&self) -> usize;

    /// Whether what it takes is lost to every other program on the machine.
    fn shares_host_memory(&self) -> bool;

    fn free_memory(&self) -> Result<u64>;

    /// For one engine.
    fn pipeline(&self) -> Result<Arc<dyn Pipeline>>;

    /// Makes a step stop where it needs these experts, which are on the host, and go on with their results.
    fn consult(&self, experts: Box<dyn Experts>) -> Box<dyn Experts>;

    /// What it has done since it was last asked.
    fn take_activity(&self) -> Activity;

    /// Tries the instructions that its kernels are built from, and names any that misbehave.
    fn probe(&self) -> Result<()>;
}

/// Runs one step at a time, from which only the chosen tokens come back.
pub trait Pipeline: Send + Sync {
    /// Waits until no other engine is queueing operations on the device.
    fn begin(&self) -> Box<dyn Turn + '_>;

    /// Waits for the step that was last submitted, and gives an outcome for each of its requests.
    fn wait(&self) -> Result<Vec<Drawn>>;
}

/// The right to queue a step's operations. Dropping it discards them.
pub trait Turn {
    /// Starts the step, with a request for each row of `logits`. The step before must have been waited for.
    fn submit(self: Box<Self>, logits: &Rows, requests: &[Request], late_tokens: &[u32]) -> Result<()>;

    /// Takes all the memory that the step would, and runs nothing.
    fn rehearse(self: Box<Self>, logits: &Rows) -> Result<()>;
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub launches: usize,
    /// Steps that ran as one recorded graph.
    pub replays: usize,
    /// The kernels that have been queued, even if only in rehearsal.
    pub kernels: std::collections::BTreeSet<&'static str>,
}
