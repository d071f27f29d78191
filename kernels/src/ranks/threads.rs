//! The collective of ranks that are threads with rows on the host.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use candle_core::{Context, Result, Tensor};

use super::{Alarm, Collective};
use crate::Rows;

const ALARM_POLL: Duration = Duration::from_millis(50);

pub struct Threads {
    rank: usize,
    table: Arc<(Mutex<Round>, Condvar)>,
    alarm: Alarm,
}

struct Round {
    number: u64,
    parts: Vec<Option<Tensor>>,
    /// That of the round before. No round ends until every rank has taken it.
    sum: Option<Tensor>,
}

impl Threads {
    pub fn group(count: usize, alarm: &Alarm) -> impl Iterator<Item = Self> + use<> {
        let round = Round { number: 0, parts: vec![None; count], sum: None };
        let (table, alarm) = (Arc::new((Mutex::new(round), Condvar::new())), alarm.clone());
        (0..count).map(move |rank| Self { rank, table: Arc::clone(&table), alarm: alarm.clone() })
    }
}

impl Collective for Threads {
    fn sum(&self, x: &Rows) -> Result<Rows> {
        let (round, has_ended) = &*self.table;
        let mut round = round.lock().unwrap_or_else(PoisonError::into_inner);
        let number = round.number;
        round.parts[self.rank] = Some(x.host()?.clone());
        if round.parts.iter().all(Option::is_some) {
            // In the order of the ranks, whichever came last, so that a row's result depends on nothing else.
            let mut parts = round.parts.iter_mut().filter_map(Option::take);
            let sum = parts.next().map(|first| parts.try_fold(first, |sum, part| sum + part)).transpose()?;
            (round.number, round.sum) = (number + 1, sum);
            has_ended.notify_all();
        }
        while round.number == number {
            self.alarm.check()?;
            round = has_ended.wait_timeout(round, ALARM_POLL).unwrap_or_else(PoisonError::into_inner).0;
        }
        round.sum.clone().map(Rows::from).context("there are no ranks")
    }
}
