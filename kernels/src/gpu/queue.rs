//! A step's launches, which run together: one by one, or as a graph once the very same ones have come before.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::{Result, bail};

use super::abi::{EXCHANGE_BYTES, Kernel, Plain};
use super::driver::{Graph, Launch};
use super::memory::Memory;
use super::staging::Staging;
use crate::Activity;

const REMEMBERED_STEPS: usize = 64;
const LARGEST_GRID: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];

pub struct Queue {
    pub staging: Staging,
    pub activity: Activity,
    launches: Vec<Launch>,
    /// The latest first.
    history: VecDeque<Step>,
    most_shared_bytes: usize,
    memory: Arc<Memory>,
}

struct Step {
    launches: Vec<Launch>,
    graph: Option<Box<dyn Graph>>,
}

impl Queue {
    pub fn new(memory: Arc<Memory>) -> Result<Self> {
        let (activity, launches, history) = Default::default();
        let most_shared_bytes = memory.driver.properties().shared_bytes;
        Ok(Self { staging: Staging::new(&memory)?, activity, launches, history, most_shared_bytes, memory })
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

    /// Starts all that is queued.
    pub fn flush(&mut self, late_tokens: &[u32]) -> Result<()> {
        let outcome = self.staging.upload(self.memory.driver.as_ref(), late_tokens).and_then(|()| self.run());
        self.clear();
        outcome
    }

    pub fn clear(&mut self) {
        self.launches.clear();
        self.staging.clear();
        self.memory.free_retired();
    }

    fn run(&mut self) -> Result<()> {
        if self.launches.is_empty() {
            return Ok(());
        }
        let (driver, launches) = (&self.memory.driver, std::mem::take(&mut self.launches));
        self.activity.launches += launches.len();
        let seen = self.history.iter().position(|step| step.launches == launches);
        let graph = match seen.and_then(|index| self.history.remove(index)) {
            Some(Step { graph: None, .. }) => driver.record(&launches)?,
            Some(Step { graph, .. }) => graph,
            None => None,
        };
        match &graph {
            Some(graph) => graph.replay()?,
            None => driver.run(&launches)?,
        }
        self.activity.replays += usize::from(graph.is_some());
        self.history.truncate(REMEMBERED_STEPS - 1);
        self.history.push_front(Step { launches, graph });
        Ok(())
    }
}
