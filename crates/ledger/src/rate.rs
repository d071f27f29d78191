//! Rate limits, over a minute that slides.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::store::Home;
use crate::{Ledger, Result};

const MINUTE: Duration = Duration::from_secs(60);

/// When the last minute's requests came, by account and bucket.
#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<(String, u8), VecDeque<Instant>>>);

impl Ledger {
    /// Counts a request in one of an account's buckets. If that has had its `limit` within a minute, the request
    /// doesn't count, and is told how long to wait. Only PostgreSQL shares the count between processes.
    pub async fn arrive(&self, account: &str, bucket: u8, limit: u64) -> Result<Option<Duration>> {
        if let Home::Sqlite(folder) = &*self.home {
            return Ok(folder.arrivals.arrive((account.into(), bucket), limit as usize, Instant::now()));
        }
        let query = sqlx::query_scalar("SELECT arrive($1, $2, $3)").bind(account).bind(i64::from(bucket));
        let seconds: Option<f64> = self.query(|pool| query.bind(limit as i64).fetch_one(pool)).await?;
        Ok(seconds.map(Duration::from_secs_f64))
    }
}

impl Arrivals {
    fn arrive(&self, bucket: (String, u8), limit: usize, now: Instant) -> Option<Duration> {
        let mut buckets = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let arrivals = buckets.entry(bucket).or_default();
        while arrivals.pop_front_if(|&mut arrival| now >= arrival + MINUTE).is_some() {}
        if let Some(&blocking) = arrivals.len().checked_sub(limit).and_then(|at| arrivals.get(at)) {
            return Some(blocking + MINUTE - now);
        }
        arrivals.push_back(now);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_says_exactly_how_long_to_wait() {
        let (arrivals, start) = (Arrivals::default(), Instant::now());
        let waits = [0, 20, 30, 59, 60, 61].map(|second| {
            arrivals.arrive(("a".into(), 0), 2, start + Duration::from_secs(second)).map_or(0, |wait| wait.as_secs())
        });
        assert_eq!(waits, [0, 0, 30, 1, 0, 19]);
    }
}
