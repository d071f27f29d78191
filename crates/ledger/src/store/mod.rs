//! The database, which is SQLite for one machine or PostgreSQL for several. One set of queries serves both.

mod lease;
mod postgres;
mod processes;
mod sqlite;

use std::sync::Arc;
use std::time::Duration;

pub use postgres::DEFAULT_LEASE_SECONDS;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{Any, AnyConnection, AnyPool, Connection, Executor, SqlSafeStr};

use crate::{Error, Result};

/// `(version, description, SQL)`. A released one is never edited: its checksum is in every ledger that has run it.
type Step = (i64, &'static str, &'static str);
const BOOKS: Step = (1, "accounts, keys and usage", include_str!("../../migrations/1.sql"));
/// How long a query waits for a connection or a lock before the ledger counts as unusable.
const PATIENCE: Duration = Duration::from_secs(5);

pub type Transaction = sqlx::Transaction<'static, Any>;

/// Clones share their connections. Queries reach those through `query` and `change`, which give them a deadline.
#[derive(Clone)]
pub struct Ledger {
    pool: AnyPool,
    metering: AnyPool,
    /// What this process's reservations are held under.
    pub(crate) process: String,
    pub(crate) home: Arc<Home>,
}

/// Each has connections of its own.
pub(crate) enum Lane {
    /// For changes that must outlast a power cut.
    Durable,
    /// For each request's writes, which outlast the process at once.
    Metering,
}

pub(crate) enum Home {
    Sqlite(sqlite::Folder),
    Postgres(lease::Lease),
}

impl Ledger {
    pub(crate) async fn query<'a, T, E: Into<Error>, F: Future<Output = Result<T, E>>>(
        &'a self,
        work: impl FnOnce(&'a AnyPool) -> F,
    ) -> Result<T> {
        self.in_time(work(&self.pool)).await
    }

    /// Gives `work` a transaction to commit, once no other can change the account, so that what it reads stays true.
    pub(crate) async fn change<T, F: Future<Output = Result<T>>>(
        &self,
        lane: Lane,
        account: &str,
        work: impl FnOnce(Transaction) -> F,
    ) -> Result<T> {
        self.in_time(async { work(self.begin(lane, account).await?).await }).await
    }

    async fn begin(&self, lane: Lane, account: &str) -> Result<Transaction> {
        let pool = match lane {
            Lane::Durable => &self.pool,
            Lane::Metering => &self.metering,
        };
        let Home::Postgres(_) = *self.home else { return Ok(pool.begin_with("BEGIN IMMEDIATE").await?) };
        let mut transaction = pool.begin().await?;
        let lock = sqlx::query("SELECT 1 FROM accounts WHERE name = $1 FOR NO KEY UPDATE");
        lock.bind(account).execute(&mut *transaction).await?;
        Ok(transaction)
    }

    /// A host that has frozen or been cut off gives no error.
    async fn in_time<T, E: Into<Error>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T> {
        let Home::Postgres(_) = *self.home else { return work.await.map_err(Into::into) };
        let outcome = tokio::time::timeout(2 * PATIENCE, work).await;
        outcome.map_err(|_| Error::storage("the database doesn't answer"))?.map_err(Into::into)
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.metering.is_closed()
    }

    /// Ends a lease, or folds SQLite's write-ahead log into its one file if no other process is using that.
    pub async fn close(&self) {
        let close = async {
            self.metering.close().await;
            self.pool.close().await;
            if let Home::Postgres(lease) = &*self.home {
                lease.end().await;
            }
            Ok::<_, Error>(())
        };
        drop(self.in_time(close).await);
    }
}

/// Brings the schema up to date. It tries one connection first, as a pool would hide why it can't connect.
async fn migrate(address: &AnyConnectOptions, settings: &'static str, steps: &[Step]) -> Result<()> {
    sqlx::any::install_default_drivers();
    let connection = tokio::time::timeout(PATIENCE, AnyConnection::connect_with(address)).await;
    let mut connection = connection.map_err(|_| Error::storage("the database doesn't answer"))??;
    connection.execute(settings).await?;
    let migration = |&(version, about, sql): &Step| {
        Migration::new(version, about.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let pool = pool(1, settings).connect_with(address.clone()).await?;
    connection.close().await?;
    let outcome = Migrator::with_migrations(steps.iter().map(migration).collect()).run(&pool).await;
    pool.close().await;
    match outcome {
        Ok(()) => Ok(()),
        Err(MigrateError::VersionMissing(version)) => {
            Err(Error::storage(format!("a newer tallow wrote it, in format {version}")))
        }
        Err(other) => Err(Error::storage(other)),
    }
}

/// Each connection first runs `settings`.
fn pool(connections: u32, settings: &'static str) -> AnyPoolOptions {
    let pool = AnyPoolOptions::new().max_connections(connections).acquire_timeout(PATIENCE);
    pool.after_connect(move |connection, _| Box::pin(async move { connection.execute(settings).await.map(drop) }))
}

fn new_process_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}
