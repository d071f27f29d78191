//! Who is asking, and what is kept in memory for each account.

use std::sync::Arc;

use tallow_chat::{Error, ErrorKind, Result};
use tallow_engine::CacheScope;
use tokio::sync::Semaphore;

use crate::{Ledger, from_ledger};

const BOOKS_PER_MINUTE: u64 = 600;

/// Proof that a request's sender was checked, and who that is.
#[derive(Clone)]
pub struct Account {
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) role: Role,
    pub(crate) key_id: Option<String>,
    pub(crate) requests_per_minute: u64,
}

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    User,
    /// Makes and revokes its account's keys.
    Manager,
    Owner,
}

/// Each has a rate limit of its own.
#[derive(Clone, Copy)]
pub enum Bucket {
    General,
    /// Agents count tokens many times in a turn, so this one is ten times as large.
    Counting,
    /// Usage and keys, which must stay within reach of an account that is at its limit.
    Books,
}

/// What an account's keys have in common.
pub(crate) struct Tenant {
    pub name: String,
    pub scope: CacheScope,
    pub places: Arc<Semaphore>,
}

impl Tenant {
    pub fn new(name: &str, places: usize) -> Self {
        let (scope, places) = (CacheScope::for_account(name), Arc::new(Semaphore::new(places)));
        Self { name: name.into(), scope, places }
    }
}

impl Account {
    pub fn name(&self) -> &str {
        &self.tenant.name
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn require(&self, role: Role) -> Result<()> {
        let needed = if role == Role::Owner { "the owner key" } else { "a managing key" };
        if self.role >= role { Ok(()) } else { Err(Error::new(ErrorKind::Forbidden, format!("this needs {needed}"))) }
    }

    /// Counts a request against the rate limit. One that is refused doesn't count.
    pub async fn pace(&self, bucket: Bucket, ledger: &Ledger) -> Result<()> {
        if self.role == Role::Owner {
            return Ok(());
        }
        let (index, limit) = match (bucket, self.role) {
            (Bucket::General, _) => (0, self.requests_per_minute),
            (Bucket::Counting, _) => (1, self.requests_per_minute.saturating_mul(10)),
            (Bucket::Books, Role::User) => (2, BOOKS_PER_MINUTE),
            // A key that has leaked must not be able to block its own revocation.
            (Bucket::Books, _) => (3, BOOKS_PER_MINUTE),
        };
        let Some(wait) = ledger.arrive(self.name(), index, limit).await.map_err(from_ledger)? else { return Ok(()) };
        let message = format!("Rate limit exceeded: this account may make {limit} such requests a minute");
        Err(Error::new(ErrorKind::RateLimited { seconds: wait.as_secs_f32().ceil() as u32 }, message))
    }
}
