//! What each request used, and each day's totals.

use schemars::JsonSchema;
use serde::Serialize;
use sqlx::Row as _;

use crate::store::{Lane, Transaction};
use crate::{DAY_SECONDS, Ledger, Money, Result, Tokens, day_of};

/// Rows deleted in one transaction, so that requests get their turn in between.
const ROLL_UP_BATCH: i64 = 2000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Entry {
    /// The reply's `x-request-id`.
    pub id: String,
    /// The `id` in the reply's body.
    pub response_id: String,
    pub key_id: Option<String>,
    /// Filled in when an entry is read.
    pub key_name: Option<String>,
    /// When it began, in seconds since 1970.
    pub time: i64,
    pub model: String,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub tokens: Tokens,
    pub cost: Money,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Finished,
    /// The client hung up.
    Abandoned,
    /// The answer failed its schema's check.
    Misfit,
    /// The server failed, which costs nothing.
    Failed,
}

impl Outcome {
    const ALL: [Self; 4] = [Self::Finished, Self::Abandoned, Self::Misfit, Self::Failed];

    pub fn name(self) -> &'static str {
        ["finished", "abandoned", "misfit", "failed"][self as usize]
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Page {
    /// Newest first.
    pub requests: Vec<Entry>,
    pub has_more: bool,
    /// Send it as `after` for the next page.
    pub next: Option<i64>,
}

#[derive(Debug, PartialEq, Serialize, JsonSchema)]
pub struct DailyTotal {
    /// As `2027-01-31`, in UTC.
    pub date: String,
    pub model: String,
    pub requests: i64,
    #[serde(flatten)]
    pub tokens: Tokens,
    pub cost: Money,
}

/// Returns the request's number.
pub(crate) async fn record(database: &mut sqlx::AnyConnection, account: &str, day: i64, entry: &Entry) -> Result<i64> {
    let with_usage = |sql| {
        let query = sqlx::query::<sqlx::Any>(sql).bind(account).bind(&entry.model).bind(entry.tokens.prompt_tokens);
        query.bind(entry.tokens.cached_tokens).bind(entry.tokens.completion_tokens).bind(entry.cost.0)
    };
    let request = with_usage(
        "INSERT INTO requests VALUES ($1, (SELECT COALESCE(MAX(number), 0) + 1 FROM requests WHERE account = $1),
            $7, $8, $9, $10, $2, $11, $3, $4, $5, $6) RETURNING number",
    );
    let request = request.bind(&entry.id).bind(&entry.response_id).bind(&entry.key_id).bind(entry.time);
    let number = request.bind(entry.outcome.name()).fetch_one(&mut *database).await?.try_get(0)?;
    let total = with_usage(
        "INSERT INTO totals VALUES ($1, $7, $2, 1, $3, $4, $5, $6) ON CONFLICT (account, day, model) DO UPDATE SET
            requests = totals.requests + 1, prompt_tokens = totals.prompt_tokens + $3, cached_tokens = totals.cached_tokens + $4,
            completion_tokens = totals.completion_tokens + $5, cost = totals.cost + $6",
    );
    total.bind(day).execute(database).await?;
    Ok(number)
}

impl Ledger {
    /// For a request that reserved nothing, and so costs nothing.
    pub async fn record(&self, account: &str, entry: &Entry) -> Result<()> {
        let write = |mut transaction: Transaction| async move {
            record(&mut transaction, account, day_of(entry.time), entry).await?;
            Ok(transaction.commit().await?)
        };
        self.change(Lane::Metering, account, write).await
    }

    pub async fn requests(&self, account: &str, after: Option<i64>, limit: u32) -> Result<Page> {
        type Row = (i64, String, String, Option<String>, Option<String>, i64, String, String, i64, i64, i64, i64);
        let query = sqlx::query_as(
            "SELECT number, id, response_id, key_id, (SELECT name FROM api_keys WHERE api_keys.id = key_id), time, model,
                outcome, prompt_tokens, cached_tokens, completion_tokens, cost
            FROM requests WHERE account = $1 AND number < $2 ORDER BY number DESC LIMIT $3 + 1",
        );
        let query = query.bind(account).bind(after.unwrap_or(i64::MAX)).bind(i64::from(limit));
        let mut rows: Vec<Row> = self.query(|pool| query.fetch_all(pool)).await?;
        let has_more = rows.len() > limit as usize;
        rows.truncate(limit as usize);
        let next = rows.last().filter(|_| has_more).map(|row| row.0);
        let entry = |row: Row| {
            let (
                _,
                id,
                response_id,
                key_id,
                key_name,
                time,
                model,
                outcome,
                prompt_tokens,
                cached_tokens,
                completion_tokens,
                cost,
            ) = row;
            let outcome = Outcome::ALL.into_iter().find(|known| known.name() == outcome).unwrap_or_default();
            let tokens = Tokens { prompt_tokens, cached_tokens, completion_tokens };
            Entry { id, response_id, key_id, key_name, time, model, outcome, tokens, cost: Money(cost) }
        };
        Ok(Page { requests: rows.into_iter().map(entry).collect(), has_more, next })
    }

    /// For each model, on the `days` days that end with the day of `time`. Oldest first.
    pub async fn daily_totals(&self, account: &str, days: u32, time: i64) -> Result<Vec<DailyTotal>> {
        let query = sqlx::query_as(
            "SELECT day, model, requests, prompt_tokens, cached_tokens, completion_tokens, cost FROM totals
            WHERE account = $1 AND day > $2 ORDER BY day, model",
        );
        let rows = self.query(|pool| query.bind(account).bind(day_of(time) - i64::from(days)).fetch_all(pool)).await?;
        let total =
            |(day, model, requests, prompt_tokens, cached_tokens, completion_tokens, cost): (i64, _, _, _, _, _, _)| {
                let date =
                    jiff::Timestamp::from_second(day * DAY_SECONDS).unwrap_or_default().strftime("%F").to_string();
                DailyTotal {
                    date,
                    model,
                    requests,
                    tokens: Tokens { prompt_tokens, cached_tokens, completion_tokens },
                    cost: Money(cost),
                }
            };
        Ok(rows.into_iter().map(total).collect())
    }

    /// Leaves only daily totals of the requests before the `days` days that end with the day of `time`. Returns their number.
    pub async fn roll_up(&self, days: u32, time: i64) -> Result<u64> {
        let (before, mut deleted) = ((day_of(time) + 1 - i64::from(days)) * DAY_SECONDS, 0);
        let accounts: Vec<String> =
            self.query(|pool| sqlx::query_scalar("SELECT name FROM accounts").fetch_all(pool)).await?;
        for account in &accounts {
            loop {
                let start = std::time::Instant::now();
                match self
                    .change(Lane::Metering, account, |transaction| delete_batch(transaction, account, before))
                    .await?
                {
                    0 => break,
                    rows => deleted += rows,
                }
                // SQLite's lock has no queue: another process gets it only if it is often free.
                tokio::time::sleep(start.elapsed()).await;
            }
        }
        Ok(deleted)
    }
}

async fn delete_batch(mut transaction: Transaction, account: &str, before: i64) -> Result<u64> {
    let delete = sqlx::query(
        "DELETE FROM requests WHERE account = $1 AND time < $2
        AND number IN (SELECT number FROM requests WHERE account = $1 ORDER BY number LIMIT $3)",
    );
    let deleted = delete.bind(account).bind(before).bind(ROLL_UP_BATCH).execute(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(deleted.rows_affected())
}
