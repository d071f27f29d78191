//! Emulated GPUs as ranks, with threads standing in for NCCL.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};

use super::emulator::Emulator;
use super::{Driver, Graph, Launch, Properties, Sum};
use crate::gpu::abi::Address;
use crate::ranks::Threads;
use crate::{Alarm, Collective};

#[derive(Clone)]
pub struct Linked {
    emulator: Arc<Emulator>,
    threads: Arc<Threads>,
    count: usize,
}

struct Recording(Linked, Vec<Launch>);

impl Linked {
    pub fn group(emulators: impl ExactSizeIterator<Item = Emulator>, alarm: &Alarm) -> Vec<Self> {
        let count = emulators.len();
        let link = |(emulator, threads)| Self { emulator: Arc::new(emulator), threads: Arc::new(threads), count };
        emulators.zip(Threads::group(count, alarm)).map(link).collect()
    }

    fn launch(&self, launch: &Launch, is_in_graph: bool) -> Result<()> {
        let Some(Sum { from, to, floats }) = launch.as_sum() else {
            return self.emulator.run(std::slice::from_ref(launch));
        };
        // One more float counts the ranks that are in a graph, which NCCL needs to be all or none.
        let (floats, mut part) = (floats as usize, vec![f32::from(is_in_graph); floats as usize + 1]);
        self.download(Address(from), bytemuck::cast_slice_mut(&mut part[..floats]))?;
        let sum = self.threads.sum(&Tensor::new(part, &Device::Cpu)?.into())?.to_tensor()?.to_vec1::<f32>()?;
        if !(sum[floats] as usize).is_multiple_of(self.count) {
            bail!("a sum is in the graphs of only some ranks");
        }
        self.upload(Address(to), bytemuck::cast_slice(&sum[..floats]))
    }
}

impl Driver for Linked {
    fn properties(&self) -> Properties {
        self.emulator.properties()
    }

    fn free_memory(&self) -> Result<u64> {
        self.emulator.free_memory()
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.emulator.allocate(bytes)
    }

    fn free(&self, address: Address) {
        self.emulator.free(address);
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.emulator.upload(to, bytes)
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.emulator.download(from, bytes)
    }

    fn run(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| self.launch(launch, false))
    }

    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        Ok(Some(Box::new(Recording(self.clone(), launches.to_vec()))))
    }
}

impl Graph for Recording {
    fn replay(&self) -> Result<()> {
        self.1.iter().try_for_each(|launch| self.0.launch(launch, true))
    }
}
