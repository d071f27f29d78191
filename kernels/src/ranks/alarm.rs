//! How ranks learn that one of them has failed, so that none waits for it.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use candle_core::{Error, Result};

/// Keeps the first failure for good, as the rest only follow from it.
#[derive(Clone, Default)]
pub struct Alarm(Arc<OnceLock<String>>);

impl Alarm {
    pub fn raise(&self, rank: usize, cause: impl Display) -> Error {
        Error::Msg(self.0.get_or_init(|| format!("rank {rank} failed: {cause}")).clone())
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |failure| Err(Error::Msg(failure.clone())))
    }

    /// Blocks until a rank fails, and says why it did.
    pub fn wait(&self) -> &str {
        self.0.wait()
    }

    /// Raises the alarm if `work` is still blocked after `patience`.
    pub fn within<T>(&self, patience: Duration, work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::thread::scope(|scope| {
            let (_is_working, ended) = mpsc::channel::<()>();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                if ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
                    self.raise(0, format!("its step has not ended in {patience:?}"));
                }
            })?;
            work()
        })
    }

    /// Works on each rank's part in a thread of its own. An error or a panic raises the alarm at once.
    pub fn watch<I: Send, T: Send>(&self, parts: Vec<I>, work: impl Fn(I) -> Result<T> + Sync) -> Result<Vec<T>> {
        let watched = &|rank, part| match catch_unwind(AssertUnwindSafe(|| work(part))) {
            Ok(outcome) => outcome.map_err(|error| self.raise(rank, error)),
            Err(_) => Err(self.raise(rank, "it panicked")),
        };
        std::thread::scope(|scope| {
            let start = |(rank, part)| {
                let thread = std::thread::Builder::new().name(format!("rank-{rank}"));
                thread.spawn_scoped(scope, move || watched(rank, part)).map_err(|error| self.raise(rank, error))
            };
            let mut parts = parts.into_iter().enumerate();
            let (first, threads) = (parts.next(), parts.map(start).collect::<Result<Vec<_>>>()?);
            let others = threads.into_iter().map(|thread| thread.join().map_err(|_| Error::msg("a rank panicked"))?);
            first.map(|(rank, part)| watched(rank, part)).into_iter().chain(others).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_never_ends_by_itself_raises_the_alarm() {
        let alarm = Alarm::default();
        assert!(alarm.within(Duration::from_secs(600), || Ok(())).and_then(|()| alarm.check()).is_ok());
        assert!(alarm.within(Duration::ZERO, || Ok(alarm.wait())).unwrap().contains("has not ended"));
    }
}
