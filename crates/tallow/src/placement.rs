//! Where weights go: to one device, to several ranks, or partly to the host's memory.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use tallow_kernels::{Alarm, Backend, Device, Ranks};
use tallow_model::{HostExperts, LoadOptions, Placement};
use tallow_service::Card;
use tokio::task::spawn_blocking;

use crate::memory;

pub const MOST_RANKS: i64 = 64;
const TO_MAKE_ROOM: &str = "Try a smaller model, or --quantize w4 if its weights are floats. \
    `tallow inspect MODEL` says what would fit, and with --gpus how to split it";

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
    pub async fn open(&self, device: Device, threads: usize) -> Result<Devices> {
        let count = self.tensor_parallel.into();
        let ranks = if count > 1 { Some(open_ranks(device, count, threads).await?) } else { None };
        let backend = match &ranks {
            Some(ranks) => Arc::clone(ranks.first()),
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

    pub fn alarm(&self) -> Option<Alarm> {
        self.placement.ranks.as_ref().map(|ranks| ranks.alarm.clone())
    }

    /// What each rank has for weights and caches.
    pub fn free_memory(&self) -> Result<u64> {
        match self.backend.accelerator() {
            Some(gpu) => Ok(gpu.free_memory()?),
            None => Ok(memory::available()? / self.ranks()),
        }
    }

    pub fn check_room(&self, card: &Card, folder: &Path) -> Result<()> {
        let outline =
            tallow_model::inspect(folder, LoadOptions { placement: Some(&self.placement), ..card.load_options() })?;
        let on_host = outline.bytes_of_experts(self.placement.host_experts.as_ref().map_or(0, |host| host.layers));
        let needs = [
            (
                if self.ranks() > 1 { "its weights on each rank" } else { "its weights" },
                outline.weight_bytes - on_host,
                self.free_memory()?,
            ),
            ("its experts on the host", on_host * self.ranks(), memory::available()?),
        ];
        for (what, needed, free) in needs {
            let (needed, free) = (ByteSize(needed), ByteSize(free));
            ensure!(needed <= free, "{what} need {needed}, and only {free} of memory is free. {TO_MAKE_ROOM}");
        }
        Ok(())
    }
}

/// Checks their sums too.
pub async fn open_ranks(device: Device, count: usize, threads: usize) -> Result<Ranks> {
    let ranks = device.open_ranks(count, threads)?;
    watched(Some(ranks.alarm.clone()), move || match ranks.check_sums() {
        Ok(()) => Ok(ranks),
        Err(error) => {
            // Freeing a GPU's memory would wait for the sum that is stuck.
            std::mem::forget(ranks);
            Err(error.into())
        }
    })
    .await
}

/// Runs blocking work, and gives up on it if a rank fails: the others may wait for that one for ever.
pub async fn watched<T: Send + 'static>(
    alarm: Option<Alarm>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::select! {
        biased;
        outcome = spawn_blocking(work) => outcome?,
        failure = failure(alarm) => bail!(failure?),
    }
}

/// Waits until a rank fails, and says why it did.
pub async fn failure(alarm: Option<Alarm>) -> Result<String> {
    let Some(alarm) = alarm else { return std::future::pending().await };
    Ok(spawn_blocking(move || alarm.wait().to_owned()).await?)
}

fn parse_layers(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(usize::MAX) } else { text.parse().map_err(|_| "expected a number of layers, or `all`") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_is_stuck_is_left_when_a_rank_fails() {
        let (alarm, (_holding, held)) = (Alarm::default(), std::sync::mpsc::channel::<()>());
        let outcome = watched(Some(alarm.clone()), move || {
            alarm.raise(1, "it is gone");
            Ok(held.recv()?)
        });
        assert_eq!(outcome.await.unwrap_err().to_string(), "rank 1 failed: it is gone");
    }
}
