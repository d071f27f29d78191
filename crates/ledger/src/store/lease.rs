//! Which replicas are alive. Each beats once a second, and watches the others' beats.
//!
//! Silence is measured in the watcher's own beats, not by a clock. So clocks need not agree, and no lease runs out while
//! the database is down.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::AnyPool;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::PATIENCE;

const BEAT: Duration = Duration::from_secs(1);

/// Dropped, it runs out, as if the process had died.
pub struct Lease {
    pool: AnyPool,
    process: String,
    keeper: JoinHandle<()>,
}

struct Keeper {
    pool: AnyPool,
    process: String,
    length: u32,
    beats: i64,
    /// For a process and its latest beat, how many of ours have passed since.
    silences: HashMap<(String, i64), u32>,
}

impl Lease {
    pub fn start(pool: AnyPool, process: String, length: u32) -> Self {
        let keeper =
            Keeper { pool: pool.clone(), process: process.clone(), length, beats: 0, silences: HashMap::new() };
        Self { pool, process, keeper: tokio::spawn(keeper.run()) }
    }

    /// Frees this process's reservations now, if the database is there.
    pub async fn end(&self) {
        self.keeper.abort();
        drop(evict(&self.pool, &self.process, i64::MAX).await);
        self.pool.close().await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

impl Keeper {
    async fn run(mut self) {
        loop {
            if !matches!(timeout(PATIENCE, self.beat()).await, Ok(Ok(()))) {
                self.silences.clear();
            }
            sleep(BEAT).await;
        }
    }

    async fn beat(&mut self) -> sqlx::Result<()> {
        self.beats += 1;
        let renew = sqlx::query("INSERT INTO leases VALUES ($1, $2) ON CONFLICT (process) DO UPDATE SET beat = $2");
        renew.bind(&self.process).bind(self.beats).execute(&self.pool).await?;
        let everyone = sqlx::query_as(
            "SELECT process, COALESCE(beat, 0)
            FROM leases FULL JOIN (SELECT DISTINCT process FROM reservations) AS holders USING (process)",
        );
        let latest: Vec<(String, i64)> = everyone.fetch_all(&self.pool).await?;
        let silence = |latest| (self.silences.get(&latest).map_or(0, |beats| beats + 1), latest);
        self.silences = latest.into_iter().map(silence).map(|(beats, latest)| (latest, beats)).collect();
        for ((process, beat), _) in self.silences.iter().filter(|&(_, &silence)| silence >= self.length) {
            evict(&self.pool, process, *beat).await?;
        }
        // Here too, as every process comes by each second: the rate limit's old rows go.
        let sweep = sqlx::query(
            "DELETE FROM arrivals WHERE ctid = ANY (ARRAY(SELECT ctid FROM arrivals WHERE expires < now() FOR UPDATE SKIP LOCKED))",
        );
        sweep.execute(&self.pool).await.map(drop)
    }
}

/// Frees a process's reservations, unless it has beaten since `beat`.
async fn evict(pool: &AnyPool, process: &str, beat: i64) -> sqlx::Result<()> {
    let delete = sqlx::query(
        "WITH ended AS (DELETE FROM leases WHERE process = $1 AND beat <= $2)
        DELETE FROM reservations WHERE process = $1 AND NOT EXISTS (SELECT FROM leases WHERE process = $1 AND beat > $2)",
    );
    delete.bind(process).bind(beat).execute(pool).await.map(drop)
}
