//! Accounts, their plans, and their credit.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyExecutor};

use crate::store::{Lane, Transaction};
use crate::{Error, Ledger, Money, Result, check_name, day_of, now};

/// The account that the owner's requests are listed under. It has no balance and no keys of its own.
pub const OWNER: &str = "owner";

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Account {
    pub name: String,
    pub created: i64,
    pub daily_allowance: Money,
    pub daily_calls: i64,
    /// Null for the server's own limit.
    pub requests_per_minute: Option<i64>,
    pub balance: Balance,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Balance {
    /// What is left of today's. It is spent before credit.
    pub allowance: Money,
    pub credit: Money,
    /// Of those two, what requests under way may cost.
    pub reserved: Money,
    /// Today's calls that are neither used nor under way, for models metered per call.
    pub calls: i64,
}

/// What is absent stays as it is, which for a new account is nothing.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub daily_allowance: Option<Money>,
    pub daily_calls: Option<u32>,
    /// Zero goes back to the server's own limit.
    pub requests_per_minute: Option<u32>,
}

/// Each account, with its balance on the day `$1`.
macro_rules! select_accounts {
    ($rest:literal) => {
        concat!(
            "SELECT name, created, daily_allowance, daily_calls, requests_per_minute, credit,
                daily_allowance - COALESCE(days.allowance_spent, 0),
                (SELECT CAST(COALESCE(SUM(amount), 0) AS BIGINT) FROM reservations WHERE account = name),
                daily_calls - COALESCE(days.calls, 0)
                    - (SELECT CAST(COALESCE(SUM(calls), 0) AS BIGINT) FROM reservations WHERE account = name AND day = $1)
            FROM accounts LEFT JOIN days ON days.account = name AND days.day = $1 ",
            $rest
        )
    };
}

type Row = (String, i64, i64, i64, Option<i64>, i64, i64, i64, i64);

fn from_row(
    (name, created, daily, daily_calls, requests_per_minute, credit, allowance, reserved, calls): Row,
) -> Account {
    let balance = Balance {
        allowance: Money(allowance.max(0)),
        credit: Money(credit),
        reserved: Money(reserved),
        calls: calls.max(0),
    };
    Account { name, created, daily_allowance: Money(daily), daily_calls, requests_per_minute, balance }
}

pub(crate) async fn find(database: impl AnyExecutor<'_>, name: &str, day: i64) -> Result<Account> {
    let row = sqlx::query_as(select_accounts!("WHERE name = $2")).bind(day).bind(name).fetch_optional(database).await?;
    row.map(from_row).ok_or_else(|| Error::NotFound(format!("there is no account `{name}`")))
}

/// Like [`find`], for what makes no sense for the owner.
pub(crate) async fn find_customer(database: impl AnyExecutor<'_>, name: &str) -> Result<Account> {
    if name == OWNER {
        return Err(Error::Invalid("the owner has one key and no balance: create an account".into()));
    }
    find(database, name, day_of(now())).await
}

impl Ledger {
    /// `time` picks the day of the balance.
    pub async fn account(&self, name: &str, time: i64) -> Result<Account> {
        self.query(|pool| find(pool, name, day_of(time))).await
    }

    pub async fn accounts(&self) -> Result<Vec<Account>> {
        let query =
            sqlx::query_as(select_accounts!("WHERE name <> $2 ORDER BY lower(name)")).bind(day_of(now())).bind(OWNER);
        Ok(self.query(|pool| query.fetch_all(pool)).await?.into_iter().map(from_row).collect())
    }

    pub async fn create_account(&self, name: &str, credit: Money, plan: Plan) -> Result<Account> {
        check_name("an account's name", name, false)?;
        if name.chars().all(|character| character == '.') {
            return Err(Error::Invalid("an account's name may not be dots alone, which no URL can hold".into()));
        }
        let create = |mut transaction: Transaction| async move {
            let insert = sqlx::query("INSERT INTO accounts VALUES ($1, 0, 0, 0, NULL, $2) ON CONFLICT DO NOTHING");
            if insert.bind(name).bind(now()).execute(&mut *transaction).await?.rows_affected() == 0 {
                return Err(Error::Conflict(format!("the name `{name}` is taken, in this case or another")));
            }
            set_plan(&mut transaction, name, plan).await?;
            add_credit(&mut transaction, name, credit, None).await?;
            finish(transaction, name).await
        };
        self.change(Lane::Durable, name, create).await
    }

    pub async fn set_plan(&self, name: &str, plan: Plan) -> Result<Account> {
        let set = |mut transaction: Transaction| async move {
            set_plan(&mut transaction, name, plan).await?;
            finish(transaction, name).await
        };
        self.change(Lane::Durable, name, set).await
    }

    /// A negative amount takes credit away. Repeated with the same `idempotency_key`, it has no further effect.
    pub async fn add_credit(&self, name: &str, amount: Money, idempotency_key: Option<&str>) -> Result<Account> {
        let add = |mut transaction: Transaction| async move {
            add_credit(&mut transaction, name, amount, idempotency_key).await?;
            finish(transaction, name).await
        };
        self.change(Lane::Durable, name, add).await
    }
}

async fn finish(mut transaction: Transaction, name: &str) -> Result<Account> {
    let account = find_customer(&mut *transaction, name).await?;
    transaction.commit().await?;
    Ok(account)
}

async fn set_plan(database: &mut AnyConnection, name: &str, plan: Plan) -> Result<()> {
    if plan.daily_allowance.is_some_and(Money::is_negative) {
        return Err(Error::Invalid("the daily allowance may not be negative".into()));
    }
    let update = sqlx::query(
        "UPDATE accounts SET daily_allowance = COALESCE($2, daily_allowance), daily_calls = COALESCE($3, daily_calls),
            requests_per_minute = NULLIF(COALESCE($4, requests_per_minute), 0)
        WHERE name = $1",
    );
    let update = update.bind(name).bind(plan.daily_allowance.map(|amount| amount.0));
    update
        .bind(plan.daily_calls.map(i64::from))
        .bind(plan.requests_per_minute.map(i64::from))
        .execute(database)
        .await?;
    Ok(())
}

async fn add_credit(database: &mut AnyConnection, name: &str, amount: Money, key: Option<&str>) -> Result<()> {
    let key = key.map_or_else(|| format!("{:032x}", rand::random::<u128>()), str::to_owned);
    check_name("an idempotency key", &key, false)?;
    let credit = find_customer(&mut *database, name).await?.balance.credit;
    let earlier = sqlx::query_scalar("SELECT amount FROM credits WHERE account = $1 AND idempotency_key = $2");
    match (earlier.bind(name).bind(&key).fetch_optional(&mut *database).await?.map(Money), Money(credit.0 + amount.0)) {
        (Some(earlier), _) if earlier == amount => return Ok(()),
        (Some(earlier), _) => return Err(Error::Conflict(format!("that idempotency key has already added {earlier}"))),
        (None, total) if total > Money::MAX || total.is_negative() => {
            return Err(Error::Invalid(format!("credit must stay between 0 and {}, and would be {total}", Money::MAX)));
        }
        (None, _) => {}
    }
    let insert = sqlx::query("INSERT INTO credits VALUES ($1, $2, $3, $4)");
    insert.bind(name).bind(&key).bind(amount.0).bind(now()).execute(&mut *database).await?;
    sqlx::query("UPDATE accounts SET credit = credit + $2 WHERE name = $1")
        .bind(name)
        .bind(amount.0)
        .execute(database)
        .await?;
    Ok(())
}
