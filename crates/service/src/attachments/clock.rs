//! The one deadline of a request's attachments, and whose fault it is when that passes.

use std::time::Duration;

use tallow_chat::{Error, ErrorKind, Result};
use tallow_engine::CacheScope;
use tokio::time::{Instant, timeout_at};

use crate::{Share, Shares};

pub struct Clock {
    limit: Duration,
    deadline: Instant,
    /// A request that has waited for its turn might be in time if it is sent again.
    has_waited: bool,
}

impl Clock {
    pub fn start(limit: Duration) -> Self {
        Self { limit, deadline: Instant::now() + limit, has_waited: false }
    }

    pub async fn take(&mut self, shares: &Shares<CacheScope>, scope: CacheScope, amount: usize) -> Result<Share> {
        if let Some(share) = shares.take_now(scope, amount) {
            return Ok(share);
        }
        self.has_waited = true;
        shares.take(scope, amount, self.deadline).await.ok_or_else(|| self.too_late())
    }

    pub async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout_at(self.deadline, work).await.map_err(|_| self.too_late())?
    }

    pub fn check(&self) -> Result<()> {
        if Instant::now() < self.deadline { Ok(()) } else { Err(self.too_late()) }
    }

    fn too_late(&self) -> Error {
        match self.has_waited {
            true => Error::new(ErrorKind::Overloaded, "too many images and files are being worked on"),
            false => Error::invalid(format!("the images and files took over {:?} to fetch and read", self.limit)),
        }
    }
}
