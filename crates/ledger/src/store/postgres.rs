//! A ledger in PostgreSQL, for replicas on any number of machines.

use std::sync::Arc;

use sqlx::any::AnyConnectOptions;
use sqlx::{AnyPool, Connection};

use super::lease::Lease;
use super::{BOOKS, Home, PATIENCE, Step, migrate, new_process_id, pool};
use crate::{Error, Ledger, Result};

pub const DEFAULT_LEASE_SECONDS: u32 = 30;
const SHARING: Step = (2, "leases and rates", include_str!("../../migrations/2.sql"));
/// Whatever the server's defaults, a read after a lock must see what its last holder wrote, and a replica that freezes
/// in a transaction must not keep an account locked.
const SETTINGS: &str = "SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '4s'";

impl Ledger {
    /// Creates the tables if there are none. Another process's reservations are freed once it has been silent for
    /// `lease_seconds`.
    pub async fn connect(url: &str, lease_seconds: u32) -> Result<Self> {
        let is_postgres =
            |address: &AnyConnectOptions| matches!(address.database_url.scheme(), "postgres" | "postgresql");
        // No error quotes the URL, which may hold a password.
        let address = url.parse().ok().filter(is_postgres).ok_or_else(|| {
            Error::Invalid("the database must be a URL such as postgres://user:password@host/name".into())
        })?;
        Self::connect_to(address, lease_seconds).await.map_err(|error| error.at("PostgreSQL"))
    }

    async fn connect_to(address: AnyConnectOptions, lease_seconds: u32) -> Result<Self> {
        migrate(&address, SETTINGS, &[BOOKS, SHARING]).await?;
        let (process, connect) = (new_process_id(), |count| watchful_pool(count, &address));
        // The lease has a connection to itself, so that no load can make this process look dead.
        let home = Home::Postgres(Lease::start(connect(1), process.clone(), lease_seconds));
        Ok(Self { pool: connect(4), metering: connect(8), process, home: Arc::new(home) })
    }
}

/// sqlx pings a connection that comes back with no deadline, so one that has gone silent would keep its place for ever.
fn watchful_pool(connections: u32, address: &AnyConnectOptions) -> AnyPool {
    let pool = pool(connections, SETTINGS).after_release(|connection, _| {
        Box::pin(async move {
            let ping = tokio::time::timeout(PATIENCE, connection.ping()).await;
            ping.map_err(|_| sqlx::Error::PoolTimedOut)?.map(|()| true)
        })
    });
    pool.connect_lazy_with(address.clone())
}
