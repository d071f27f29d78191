//! GPUs that are ranks. Each has its own queue, and the first starts, awaits and clears them all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Context, Result, bail};

use super::Gpu;
use super::abi::Address;
use super::driver::{Driver, Sum};
use super::queue::REMEMBERED_STEPS;
use crate::{Alarm, Collective, Ranks, Rows};

/// No step takes nearly this long, unless a rank waits for one that is gone.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Followers {
    gpus: Vec<Gpu>,
    alarm: Alarm,
}

impl Gpu {
    #[cfg_attr(not(any(feature = "cuda", feature = "emulator")), expect(dead_code))]
    pub fn open_ranks(drivers: Vec<impl Driver>, alarm: Alarm) -> Result<Ranks> {
        let mut drivers = drivers.into_iter();
        let first = drivers.next().context("there are no ranks")?;
        let gpus = drivers.map(|driver| Self::new(driver, usize::MAX, Followers::default())).collect::<Result<_>>()?;
        let first = Self::new(first, usize::MAX, Followers { gpus, alarm: alarm.clone() })?;
        let members = first.team().map(|gpu| (Arc::new(gpu.clone()) as _, Arc::new(gpu.clone()) as _));
        Ok(Ranks::new(members.collect(), alarm))
    }

    /// This GPU, and any that follow it.
    pub(super) fn team(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.0.followers.gpus)
    }

    /// Starts all that is queued.
    pub(super) fn flush(&self, late_tokens: &[u32]) -> Result<()> {
        if self.team().all(|gpu| gpu.queue().is_empty()) {
            self.discard();
            return Ok(());
        }
        // NCCL needs all ranks to agree on whether a sum is part of a graph, and of which.
        let seen = (0..REMEMBERED_STEPS).find(|&age| self.team().all(|gpu| gpu.queue().repeats(age)));
        let flush = |gpu: &Self| gpu.queue().flush(late_tokens, seen);
        match &self.0.followers {
            Followers { gpus, .. } if gpus.is_empty() => flush(self),
            // A launch can block until the other ranks have made theirs, so each has a thread.
            Followers { alarm, .. } => {
                alarm.check()?;
                alarm.within(PATIENCE, || alarm.watch(self.team().collect(), flush)).map(drop)
            }
        }
    }

    pub(super) fn discard(&self) {
        self.team().for_each(|gpu| gpu.queue().clear());
    }

    /// Waits for what has been started, without blocking on a sum that a failed rank will never join.
    pub(super) fn settle(&self) -> Result<()> {
        let (Followers { gpus, alarm }, start) = (&self.0.followers, Instant::now());
        let mut busy: Vec<_> = self.team().enumerate().filter(|_| !gpus.is_empty()).collect();
        while let Some(&(rank, _)) = busy.first() {
            if start.elapsed() > PATIENCE {
                alarm.raise(rank, format!("its step has not ended in {PATIENCE:?}"));
            }
            alarm.check()?;
            busy.retain(|(rank, gpu)| {
                !gpu.0.memory.driver.is_idle().map_err(|error| alarm.raise(*rank, error)).unwrap_or(false)
            });
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Collective for Gpu {
    /// Padding is summed too, so that steps of about one size have the same launches.
    fn sum(&self, x: &Rows) -> Result<Rows> {
        let (part, sum) = (self.view(x, x.count(), x.width())?, self.rows(x.count(), x.width())?);
        if part.stride != sum.view().stride {
            bail!("only whole rows can be summed");
        }
        let [Address(from), Address(to)] = [part.data, sum.view().data];
        self.queue().push_sum(Sum { from, to, floats: (sum.capacity * sum.width) as u64 });
        Ok(sum.into())
    }
}
