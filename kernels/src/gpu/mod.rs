//! The back end for CUDA and for Metal. Its kernels are in `kernels/gpu`.
//!
//! An operation computes nothing: it checks shapes, borrows scratch and queues launches, which are plain data. They run
//! when a step is submitted or a result is read, on a GPU or in the emulator.

mod abi;
mod attention;
mod bank;
mod driver;
mod experts;
mod host_experts;
mod kv_cache;
mod latent;
mod linear;
mod memory;
mod pack;
mod pages;
mod pipeline;
mod probe;
mod queue;
mod row_ops;
mod rows;
mod slots;
mod staging;
mod team;
mod tiling;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result, TensorId};
#[cfg(feature = "metal")]
pub use driver::apple::Apple;
#[cfg(feature = "cuda")]
pub use driver::nvidia::Nvidia;
#[cfg(feature = "emulator")]
pub use driver::{
    emulator::{Chip, Emulator},
    linked::Linked,
};
pub use rows::GpuRows;

#[cfg(all(test, feature = "emulator"))]
pub use self::abi::KERNELS;
use self::abi::{Address, Kernel, Plain};
use self::driver::{Driver, Properties};
use self::memory::{Buffer, Loan, Memory, Scratch};
use self::queue::Queue;
use self::staging::{Key, Staged, bucket};
use self::team::Followers;
use crate::{
    Accelerator, Activity, Backend, Capacity, Experts, FeedForward, GatedMlp, KvCache, KvShape, LatentCache,
    LatentShape, Linear, Pipeline, Projection, Routing, RowOps, Slots,
};

/// The most groups of blocks in one launch that can each wait for their last member.
const ARRIVAL_COUNTERS: usize = 1 << 16;

#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    properties: Properties,
    queue: Mutex<Queue>,
    /// Held from the first operation of a step until it is submitted.
    turn: Mutex<()>,
    /// Layers' small tensors, uploaded when they are first used.
    constants: Mutex<HashMap<TensorId, Buffer>>,
    /// Zero between launches.
    arrivals: Buffer,
    scratch: Arc<Scratch>,
    memory: Arc<Memory>,
    followers: Followers,
}

impl Gpu {
    pub fn open(driver: impl Driver, most_multiprocessors: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self::new(driver, most_multiprocessors, Followers::default())?))
    }

    fn new(driver: impl Driver, most_multiprocessors: usize, followers: Followers) -> Result<Self> {
        let mut properties = driver.properties();
        properties.multiprocessors = properties.multiprocessors.min(most_multiprocessors);
        let memory = Memory::new(driver);
        Ok(Self(Arc::new(Shared {
            properties,
            queue: Mutex::new(Queue::new(Arc::clone(&memory))?),
            turn: Mutex::default(),
            constants: Mutex::default(),
            arrivals: memory.upload(&vec![0i32; ARRIVAL_COUNTERS])?,
            scratch: Scratch::new(Arc::clone(&memory)),
            memory,
            followers,
        })))
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0.queue)
    }

    fn launch<A: Plain>(&self, kernel: Kernel<A>, grid: [usize; 3], args: A) -> Result<()> {
        self.queue().push(kernel, grid, 0, args)
    }

    /// Room for `count` values of `T`. It must be kept until the last launch that uses it has been queued.
    fn borrow<T>(&self, count: usize) -> Result<Loan> {
        self.0.scratch.lend(count * size_of::<T>())
    }

    /// Uploads a list with the step, padded to its bucket.
    fn stage<T: Plain + Copy + Default>(&self, values: &[T]) -> Result<Staged> {
        let padded = values.iter().copied().chain(std::iter::repeat(T::default())).take(bucket(values.len()));
        let address = self.queue().staging.padded.push(padded)?;
        Ok(Staged { address, count: values.len() })
    }

    /// Uploads a list of any length, whose address must only go into other lists.
    fn stage_loose<T: Plain>(&self, values: impl IntoIterator<Item = T>) -> Result<Address> {
        self.queue().staging.loose.push(values)
    }

    fn stage_loose_words(&self, words: &[u32]) -> Result<Address> {
        self.queue().staging.loose.push_numbers(words, words.len())
    }

    fn stage_once(&self, key: Key, stage: impl FnOnce() -> Result<Staged>) -> Result<Staged> {
        if let Some(&staged) = self.queue().staging.known.get(&key) {
            return Ok(staged);
        }
        let staged = stage()?;
        self.queue().staging.known.insert(key, staged);
        Ok(staged)
    }

    /// Where kernels can read `count`.
    fn count(&self, count: usize) -> Result<Address> {
        Ok(self.stage_once(Key::Count(count), || self.stage(&[count]))?.address)
    }
}

impl Backend for Gpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }

    fn linear(&self, parts: Vec<Projection>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(linear::Stack::new(self, parts)?))
    }

    fn blockwise(&self, blocks: Vec<Projection>) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(linear::Blockwise::new(self, blocks)?))
    }

    fn mlp(&self, mlp: GatedMlp) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(experts::Mlps::new(self, vec![mlp])?))
    }

    fn experts(&self, experts: Vec<GatedMlp>, routing: Routing) -> Result<Box<dyn Experts>> {
        Ok(Box::new(experts::Mixture::new(self, experts, routing)?))
    }

    fn row_ops(&self) -> Arc<dyn RowOps> {
        Arc::new(self.clone())
    }

    fn kv_cache(&self, shape: KvShape, window: Option<usize>, capacity: Capacity) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(kv_cache::Cache::new(self, shape, window, capacity)?))
    }

    fn latent_cache(&self, shape: LatentShape, capacity: Capacity) -> Result<Box<dyn LatentCache>> {
        Ok(Box::new(latent::Cache::new(self, shape, capacity)?))
    }

    fn slots(&self, len: usize, capacity: Capacity) -> Result<Box<dyn Slots>> {
        Ok(Box::new(slots::GpuSlots::new(self, len, capacity.slots)?))
    }
}

impl Accelerator for Gpu {
    fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// Enough to fill the device many times over, and few enough that streams keep moving while a prompt is read.
    fn step_tokens(&self) -> usize {
        (16 * self.0.properties.multiprocessors / 256).clamp(1, 8) * 256
    }

    fn shares_host_memory(&self) -> bool {
        self.0.properties.language == driver::Language::Metal
    }

    fn free_memory(&self) -> Result<u64> {
        let _turn = lock(&self.0.turn);
        self.flush(&[])?;
        self.team().try_fold(u64::MAX, |least, gpu| Ok(least.min(gpu.0.memory.driver.free_memory()?)))
    }

    fn pipeline(&self) -> Result<Arc<dyn Pipeline>> {
        Ok(Arc::new(pipeline::Steps::new(self)?))
    }

    fn consult(&self, experts: Box<dyn Experts>) -> Box<dyn Experts> {
        Box::new(host_experts::HostExperts { experts: experts.into(), gpu: self.clone() })
    }

    fn take_activity(&self) -> Activity {
        let mut activity = std::mem::take(&mut self.queue().activity);
        activity.kernels.extend(self.team().flat_map(|gpu| std::mem::take(&mut gpu.queue().activity.kernels)));
        activity
    }

    fn probe(&self) -> Result<()> {
        probe::run(self)
    }
}

/// A step that panics leaves nothing here half changed that the next step doesn't clear.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
