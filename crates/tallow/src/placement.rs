//! Where weights go: to one device, to several ranks, or partly to the host's memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use tallow_kernels::{Backend, Device};
use tallow_model::{HostExperts, Outline, Placement};

use crate::memory;

pub const MOST_RANKS: i64 = 64;

#[derive(clap::Args)]
#[group(id = "placement")]
pub struct Options {
    /// Split each model across so many GPUs of this machine
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    tensor_parallel: u16,
    /// Keep the experts of so many layers in this machine's memory, and run them on its CPU
    #[arg(long, value_name = "LAYERS|all", value_parser = parse_layers)]
    host_experts: Option<usize>,
}

/// The devices that models are loaded on.
#[derive(Clone)]
pub struct Devices {
    /// The only one, or the first rank's.
    pub backend: Arc<dyn Backend>,
    pub placement: Placement,
}

impl Options {
    pub fn open(&self, device: Device, threads: usize) -> Result<Devices> {
        let count = self.tensor_parallel.into();
        let ranks = (count > 1).then(|| device.open_ranks(count, threads)).transpose()?;
        let backend = match &ranks {
            Some(ranks) => {
                // Freeing a GPU's memory would wait for the sum that is stuck, and the error would never be seen.
                ranks.check_sums().inspect_err(|_| std::mem::forget(ranks.clone()))?;
                Arc::clone(ranks.first())
            }
            None => device.open(threads)?,
        };
        let layers = self.host_experts.filter(|&layers| layers > 0);
        ensure!(
            layers.is_none() || backend.accelerator().is_some_and(|gpu| !gpu.shares_host_memory()),
            "--host-experts is for a GPU with memory of its own, and the device is {device}"
        );
        let host_experts = layers.map(|layers| Device::cpu().open(threads).map(|cpu| HostExperts { cpu, layers }));
        Ok(Devices { backend, placement: Placement { ranks, host_experts: host_experts.transpose()? } })
    }
}

impl Devices {
    pub fn ranks(&self) -> u64 {
        self.placement.ranks.as_ref().map_or(1, |ranks| ranks.members.len() as u64)
    }

    /// What each rank has for weights and caches.
    pub fn free_memory(&self) -> Result<u64> {
        Ok(self
            .backend
            .accelerator()
            .map_or_else(|| Ok(memory::available() / self.ranks()), |gpu| gpu.free_memory())?)
    }

    pub fn check_room(&self, outline: &Outline) -> Result<()> {
        let on_host = outline.bytes_of_experts(self.placement.host_experts.as_ref().map_or(0, |host| host.layers));
        let needs = [
            (
                if self.ranks() > 1 { "its weights on each rank" } else { "its weights" },
                outline.weight_bytes - on_host,
                self.free_memory()?,
            ),
            ("its experts on the host", on_host * self.ranks(), memory::available()),
        ];
        for (what, needed, free) in needs {
            ensure!(needed <= free, "{what} need {}, and only {} of memory is free", ByteSize(needed), ByteSize(free));
        }
        Ok(())
    }
}

fn parse_layers(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(usize::MAX) } else { text.parse().map_err(|_| "expected a number of layers, or `all`") }
}
