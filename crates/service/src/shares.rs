//! A bounded resource, of which no account can take all.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

/// `K` tells accounts apart.
pub struct Shares<K> {
    each: usize,
    all: Arc<Semaphore>,
    by_account: Mutex<HashMap<K, Arc<Semaphore>>>,
}

/// Given back when it is dropped.
pub struct Share([OwnedSemaphorePermit; 2]);

impl<K: Hash + Eq> Shares<K> {
    /// `each` is the most that one account can have.
    pub fn new(each: usize, all: usize) -> Self {
        Self { each, all: Arc::new(Semaphore::new(all)), by_account: Mutex::default() }
    }

    pub async fn take(&self, account: K, amount: usize, deadline: Instant) -> Option<Share> {
        let [own, all] = self.sources(account).map(|from| from.acquire_many_owned(amount.min(self.each) as u32));
        timeout_at(deadline, async { Some(Share([own.await.ok()?, all.await.ok()?])) }).await.ok()?
    }

    pub fn take_now(&self, account: K, amount: usize) -> Option<Share> {
        let [own, all] = self.sources(account).map(|from| from.try_acquire_many_owned(amount.min(self.each) as u32));
        Some(Share([own.ok()?, all.ok()?]))
    }

    fn sources(&self, account: K) -> [Arc<Semaphore>; 2] {
        let mut by_account = self.by_account.lock().unwrap_or_else(PoisonError::into_inner);
        [&*by_account.entry(account).or_insert_with(|| Arc::new(Semaphore::new(self.each))), &self.all].map(Arc::clone)
    }
}

impl Share {
    pub(crate) fn shrink_to(&mut self, amount: usize) {
        self.0.iter_mut().for_each(|permit| drop(permit.split(permit.num_permits().saturating_sub(amount))));
    }
}
