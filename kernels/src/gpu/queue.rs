//! A step's launches, which run together: one by one, or as a graph once the very same ones have come before.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::{Result, bail};

use super::abi::{EXCHANGE_BYTES, Kernel, Plain};
use super::driver::{Driver, Graph, Launch, Sum};
use super::memory::Memory;
use super::staging::Staging;
use crate::Activity;

pub const REMEMBERED_STEPS: usize = 64;
const LARGEST_GRID: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];

/// Work for the host in the middle of a step. It is told the step's late tokens.
pub type Interlude = Box<dyn FnOnce(&dyn Driver, &[u32]) -> Result<()> + Send>;

pub struct Queue {
    pub staging: Staging,
    pub activity: Activity,
    launches: Vec<Launch>,
    interludes: Vec<Interlude>,
    /// The latest first.
    history: VecDeque<Step>,
    most_shared_bytes: usize,
    memory: Arc<Memory>,
}

struct Step {
    launches: Vec<Launch>,
    /// Once it has been repeated, one for each stretch between interludes.
    graphs: Vec<Option<Box<dyn Graph>>>,
}

impl Queue {
    pub fn new(memory: Arc<Memory>) -> Result<Self> {
        let (activity, launches, interludes, history) = Default::default();
        let most_shared_bytes = memory.driver.properties().shared_bytes;
        Ok(Self { staging: Staging::new(&memory)?, activity, launches, interludes, history, most_shared_bytes, memory })
    }

    /// `shared_bytes` is the size of the kernel's `own_shared`.
    pub fn push<A: Plain>(&mut self, kernel: Kernel<A>, grid: [usize; 3], shared_bytes: usize, args: A) -> Result<()> {
        if grid.iter().zip(LARGEST_GRID).any(|(&size, largest)| !(1..=largest).contains(&size)) {
            bail!("kernel {} can't have a grid of {grid:?}", kernel.name);
        }
        // Metal takes only whole multiples.
        let shared_bytes = (EXCHANGE_BYTES + shared_bytes).next_multiple_of(16);
        if shared_bytes > self.most_shared_bytes {
            bail!("kernel {} needs {shared_bytes} bytes of shared memory, more than this GPU has", kernel.name);
        }
        let mut bytes = Vec::with_capacity(size_of::<A>());
        args.put(&mut bytes);
        let grid = grid.map(|size| size as u32);
        self.launches.push(Launch { kernel: kernel.name, grid, threads: kernel.threads, shared_bytes, args: bytes });
        self.activity.kernels.insert(kernel.name);
        Ok(())
    }

    pub fn push_sum(&mut self, sum: Sum) {
        self.launches.push(Launch::other(Launch::SUM, bytemuck::bytes_of(&sum)));
    }

    pub fn push_interlude(&mut self, interlude: Interlude) {
        self.launches.push(Launch::other(Launch::INTERLUDE, &[]));
        self.interludes.push(interlude);
    }

    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    /// Whether the very same launches are at this place in the history.
    pub fn repeats(&self, age: usize) -> bool {
        self.history.get(age).is_some_and(|step| step.launches == self.launches)
    }

    /// Starts all that is queued, which [`Self::repeats`] any step that is `seen`.
    pub fn flush(&mut self, late_tokens: &[u32], seen: Option<usize>) -> Result<()> {
        let uploaded = self.staging.upload(self.memory.driver.as_ref(), late_tokens);
        let outcome = uploaded.and_then(|()| self.run(late_tokens, seen));
        self.clear();
        outcome
    }

    pub fn clear(&mut self) {
        self.launches.clear();
        self.interludes.clear();
        self.staging.clear();
        self.memory.free_retired();
    }

    fn run(&mut self, late_tokens: &[u32], seen: Option<usize>) -> Result<()> {
        let (driver, launches) = (self.memory.driver.as_ref(), std::mem::take(&mut self.launches));
        self.activity.launches += launches.len();
        let stretches = || launches.split(|launch| launch.kernel == Launch::INTERLUDE);
        let record = |stretch: &[Launch]| if stretch.is_empty() { Ok(None) } else { driver.record(stretch) };
        let graphs = match seen.and_then(|age| self.history.remove(age)) {
            Some(Step { graphs, .. }) if graphs.is_empty() => stretches().map(record).collect::<Result<_>>()?,
            Some(Step { graphs, .. }) => graphs,
            None => Vec::new(),
        };
        let mut interludes = self.interludes.drain(..);
        for (index, stretch) in stretches().enumerate() {
            match graphs.get(index) {
                Some(Some(graph)) => graph.replay()?,
                _ => driver.run(stretch)?,
            }
            interludes.next().map_or(Ok(()), |interlude| interlude(driver, late_tokens))?;
        }
        self.activity.replays += usize::from(graphs.iter().any(Option::is_some));
        self.history.truncate(REMEMBERED_STEPS - 1);
        self.history.push_front(Step { launches, graphs });
        Ok(())
    }
}
