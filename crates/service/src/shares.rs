//! A bounded resource, of which no account can take all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tallow_chat::{Error, ErrorKind, Result};
use tallow_engine::CacheScope;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const PATIENCE: Duration = Duration::from_secs(60);
const ACCOUNTS_TO_FILL: usize = 4;

pub struct Shares {
    each: usize,
    all: Arc<Semaphore>,
    by_account: Mutex<HashMap<CacheScope, Arc<Semaphore>>>,
}

/// Given back when it is dropped.
pub struct Share([OwnedSemaphorePermit; 2]);

impl Shares {
    /// `each` is the most that one account can have.
    pub fn new(each: usize) -> Self {
        Self { each, all: Arc::new(Semaphore::new(each * ACCOUNTS_TO_FILL)), by_account: Mutex::default() }
    }

    pub async fn take(&self, scope: CacheScope, amount: usize) -> Result<Share> {
        let own = {
            let mut by_account = self.by_account.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(by_account.entry(scope).or_insert_with(|| Arc::new(Semaphore::new(self.each))))
        };
        let take = |from: Arc<Semaphore>| from.acquire_many_owned(amount.min(self.each) as u32);
        let both = async { Some(Share([take(own).await.ok()?, take(Arc::clone(&self.all)).await.ok()?])) };
        let busy = || Error::new(ErrorKind::Overloaded, "too many images and files are being worked on");
        tokio::time::timeout(PATIENCE, both).await.ok().flatten().ok_or_else(busy)
    }
}

impl Share {
    pub fn shrink_to(&mut self, amount: usize) {
        self.0.iter_mut().for_each(|permit| drop(permit.split(permit.num_permits().saturating_sub(amount))));
    }
}
