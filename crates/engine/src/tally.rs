//! How speculation has fared.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Debug, Default)]
pub struct DraftTally {
    drafted: AtomicU64,
    accepted: AtomicU64,
}

impl DraftTally {
    /// Tokens that were computed on a guess.
    pub fn drafted(&self) -> u64 {
        self.drafted.load(Relaxed)
    }

    /// Those that were right, and so saved their sequence a step.
    pub fn accepted(&self) -> u64 {
        self.accepted.load(Relaxed)
    }

    pub(crate) fn add(&self, drafted: usize, accepted: usize) {
        self.drafted.fetch_add(drafted as u64, Relaxed);
        self.accepted.fetch_add(accepted as u64, Relaxed);
    }
}
