//! Several back ends that each compute a share of every layer.

mod alarm;
mod threads;
mod trial;

use std::sync::{Arc, Mutex, PoisonError};

pub use alarm::Alarm;
use candle_core::Result;
pub(crate) use threads::Threads;

use crate::{Backend, Rows};

/// All that passes between ranks.
pub trait Collective: Send + Sync {
    /// Every rank calls it with rows of one shape, and all get the very same sum.
    fn sum(&self, x: &Rows) -> Result<Rows>;
}

pub struct Rank {
    pub index: usize,
    pub count: usize,
    pub backend: Arc<dyn Backend>,
    pub collective: Arc<dyn Collective>,
}

/// An engine needs only the first rank's back end: on GPUs, that runs the others' steps along with its own.
#[derive(Clone)]
pub struct Ranks {
    pub members: Arc<[Rank]>,
    pub alarm: Alarm,
    /// Models that share the ranks take turns, or their sums would mix.
    turn: Arc<Mutex<()>>,
}

impl Ranks {
    /// Ranks whose rows are on the host, such as CPU back ends with some threads each.
    pub fn on_host(backends: Vec<Arc<dyn Backend>>) -> Self {
        let alarm = Alarm::default();
        let collectives = Threads::group(backends.len(), &alarm).map(|threads| Arc::new(threads) as _);
        Self::new(backends.into_iter().zip(collectives).collect(), alarm)
    }

    pub(crate) fn new(members: Vec<(Arc<dyn Backend>, Arc<dyn Collective>)>, alarm: Alarm) -> Self {
        let count = members.len();
        let rank = |(index, (backend, collective))| Rank { index, count, backend, collective };
        Self { members: members.into_iter().enumerate().map(rank).collect(), alarm, turn: Arc::default() }
    }

    pub fn first(&self) -> &Arc<dyn Backend> {
        &self.members[0].backend
    }

    /// Runs each rank's part of a step, all at once. On the host, one that fails leaves the others without its rows,
    /// and raises the alarm. A GPU only queues its part, so there the step fails and nothing more.
    pub fn step<I: Send, T: Send>(&self, parts: Vec<I>, work: impl Fn(I) -> Result<T> + Sync) -> Result<Vec<T>> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.alarm.check()?;
        if self.first().accelerator().is_some() { Alarm::default() } else { self.alarm.clone() }.watch(parts, work)
    }
}
