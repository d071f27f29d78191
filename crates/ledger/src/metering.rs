//! Reserve, then settle: a request holds the most that it can cost, and at its end pays what it did.

use std::time::{Duration, Instant};

use tokio_retry::RetryIf;

use crate::accounts::find;
use crate::store::{Home, Lane, Transaction};
use crate::usage::record;
use crate::{Entry, Error, Ledger, Money, Outcome, Result, day_of};

const RETRY: Duration = Duration::from_secs(1);
/// How long a charge waits for PostgreSQL to come back. A stream has been delivered by then, and would else be free.
const OUTAGE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    Money(Money),
    /// One of the day's calls.
    Call,
}

/// Dropped unsettled, it is released in the background and costs nothing.
pub struct Reservation {
    ledger: Ledger,
    account: String,
    id: String,
    day: i64,
    calls: i64,
    is_settled: bool,
}

impl Ledger {
    /// Run it to its end: cancelled part way, it could leave a reservation that nothing releases.
    pub async fn reserve(&self, account: &str, hold: Hold, time: i64) -> Result<Reservation> {
        self.change(Lane::Metering, account, |transaction| self.hold(transaction, account, hold, day_of(time))).await
    }

    async fn hold(&self, mut transaction: Transaction, account: &str, hold: Hold, day: i64) -> Result<Reservation> {
        let balance = find(&mut *transaction, account, day).await?.balance;
        let free = Money((balance.allowance.0 + balance.credit.0 - balance.reserved.0).max(0));
        let (amount, calls) = match hold {
            Hold::Money(amount) if amount > free => {
                let advice = "Add credit, or lower the output limit";
                return Err(Error::Quota(format!(
                    "this request may cost ${amount}, and ${free} is available. {advice}"
                )));
            }
            Hold::Call if balance.calls == 0 => return Err(Error::Quota("no calls are left for today (UTC)".into())),
            Hold::Money(amount) => (amount.0, 0),
            Hold::Call => (0, 1),
        };
        let id = format!("{:032x}", rand::random::<u128>());
        let insert = sqlx::query("INSERT INTO reservations VALUES ($1, $2, $3, $4, $5, $6)");
        let insert = insert.bind(account).bind(&id).bind(&self.process).bind(day).bind(amount).bind(calls);
        insert.execute(&mut *transaction).await?;
        // A commit whose answer is lost may have happened, so from here on a failure releases it.
        let reservation =
            Reservation { ledger: self.clone(), account: account.into(), id, day, calls, is_settled: false };
        transaction.commit().await?;
        Ok(reservation)
    }

    async fn release(&self, account: &str, id: &str) -> Result<()> {
        let release = |mut transaction: Transaction| async move {
            delete(&mut transaction, account, id).await?;
            Ok(transaction.commit().await?)
        };
        self.change(Lane::Metering, account, release).await
    }

    /// Whether a commit that gave an error has recorded the request all the same. It waits until it can tell.
    async fn has_recorded(&self, account: &str, number: i64, entry: &Entry) -> bool {
        let look = |mut transaction: Transaction| async move {
            let query = sqlx::query("SELECT 1 FROM requests WHERE account = $1 AND number = $2 AND id = $3");
            Ok(query.bind(account).bind(number).bind(&entry.id).fetch_optional(&mut *transaction).await?.is_some())
        };
        retry(|| self.change(Lane::Metering, account, look), || self.may_come_back()).await.unwrap_or(false)
    }

    fn may_come_back(&self) -> bool {
        matches!(*self.home, Home::Postgres(_)) && self.is_open()
    }
}

impl Reservation {
    /// As dropping it, but the balance is free again by the time that this returns, if the ledger can be written.
    pub async fn release(mut self) {
        self.is_settled = self.ledger.release(&self.account, &self.id).await.is_ok();
    }

    /// Charges `entry.cost` against the day of the reservation, and records the request, all or nothing.
    pub async fn settle(mut self, entry: &Entry) -> Result<()> {
        let start = Instant::now();
        retry(|| self.try_to_settle(entry), || self.ledger.may_come_back() && start.elapsed() < OUTAGE).await?;
        self.is_settled = true;
        Ok(())
    }

    /// After an error, nothing has been charged.
    async fn try_to_settle(&self, entry: &Entry) -> Result<()> {
        let mut number = None;
        let commit = async |mut transaction: Transaction| {
            number = Some(self.charge(&mut transaction, entry).await?);
            Ok(transaction.commit().await?)
        };
        match (self.ledger.change(Lane::Metering, &self.account, commit).await, number) {
            (Err(_), Some(number)) if self.ledger.has_recorded(&self.account, number, entry).await => Ok(()),
            (outcome, _) => outcome,
        }
    }

    /// Returns the request's number.
    async fn charge(&self, transaction: &mut Transaction, entry: &Entry) -> Result<i64> {
        delete(transaction, &self.account, &self.id).await?;
        let allowance = find(&mut **transaction, &self.account, self.day).await?.balance.allowance.min(entry.cost);
        let is_served = entry.outcome != Outcome::Failed && entry.tokens.prompt_tokens > 0;
        let spend = sqlx::query(
            "INSERT INTO days VALUES ($1, $2, $3, $4)
            ON CONFLICT (account, day) DO UPDATE SET allowance_spent = days.allowance_spent + $3, calls = days.calls + $4",
        );
        let spend = spend.bind(&self.account).bind(self.day).bind(allowance.0).bind(self.calls * i64::from(is_served));
        spend.execute(&mut **transaction).await?;
        // The operator may have taken away what was reserved, and that leaves no debt.
        let debit = sqlx::query(
            "UPDATE accounts SET credit = CASE WHEN credit > $2 THEN credit - $2 ELSE 0 END WHERE name = $1",
        );
        debit.bind(&self.account).bind(entry.cost.0 - allowance.0).execute(&mut **transaction).await?;
        record(transaction, &self.account, self.day, entry).await
    }
}

/// Tries again after each failure of the storage, for as long as `may_go_on`.
fn retry<T, F: Future<Output = Result<T>>>(
    attempt: impl FnMut() -> F,
    may_go_on: impl Fn() -> bool,
) -> impl Future<Output = Result<T>> {
    RetryIf::start(std::iter::repeat(RETRY), attempt, move |error: &Error| {
        matches!(error, Error::Storage(_)) && may_go_on()
    })
}

async fn delete(transaction: &mut Transaction, account: &str, id: &str) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM reservations WHERE account = $1 AND id = $2")
        .bind(account)
        .bind(id)
        .execute(&mut **transaction)
        .await
        .map(drop)
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // Without a runtime the process is ending, and the next to open the ledger releases it.
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.is_settled) else { return };
        let (ledger, account, id) = (self.ledger.clone(), self.account.clone(), self.id.clone());
        runtime.spawn(async move { retry(|| ledger.release(&account, &id), || ledger.is_open()).await });
    }
}
