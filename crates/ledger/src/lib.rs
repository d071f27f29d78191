//! Accounts, their keys and balances, and what each request cost. Any number of processes may share one ledger.

mod accounts;
mod keys;
mod metering;
mod money;
mod rate;
mod store;
mod usage;

pub use accounts::{Account, Balance, OWNER, Plan};
pub use keys::{Holder, Key, NewKey, new_secret};
pub use metering::{Hold, Reservation};
pub use money::{Money, Price, Tokens};
pub use store::{DEFAULT_LEASE_SECONDS, Ledger};
pub use usage::{DailyTotal, Entry, Outcome, Page};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("Quota exceeded: {0}")]
    Quota(String),
    /// For the operator: it may name paths.
    #[error("the ledger can't be used: {0}")]
    Storage(String),
}

impl Error {
    fn storage(cause: impl ToString) -> Self {
        Self::Storage(cause.to_string())
    }

    fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Storage(problem) => Self::Storage(format!("{place}: {problem}")),
            other => other,
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // PostgreSQL refuses text with a NUL in it, which no name has.
        match error.as_database_error().and_then(|error| error.code()).as_deref() {
            Some("22021") => Self::NotFound("nothing has that name".into()),
            _ => Self::storage(error),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::storage(error)
    }
}

const DAY_SECONDS: i64 = 24 * 3600;

/// Seconds since 1970.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

fn day_of(time: i64) -> i64 {
    time.div_euclid(DAY_SECONDS)
}

/// Names end up in terminals and tables, where a control character could pass for something else.
fn check_name(what: &str, name: &str, may_be_empty: bool) -> Result<()> {
    let problem = match name.chars().count() {
        0 if !may_be_empty => "may not be empty",
        101.. => "may have 100 characters at most",
        _ if name.chars().any(char::is_control) => "may not hold control characters",
        _ if name.trim() != name => "may not begin or end with a space",
        _ => return Ok(()),
    };
    Err(Error::Invalid(format!("{what} {problem}")))
}
