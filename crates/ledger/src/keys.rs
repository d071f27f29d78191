//! API keys. They are long and random, so a plain hash is all that need be stored.

use schemars::JsonSchema;
use serde::Serialize;

use crate::accounts::find_customer;
use crate::store::{Lane, Transaction};
use crate::{Error, Ledger, Result, check_name, now};

const MAX_LIVE_KEYS: i64 = 100;

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Key {
    pub id: String,
    pub account: String,
    pub name: String,
    /// Its last characters, to know it by.
    pub hint: String,
    /// Whether it can make and revoke its account's keys.
    pub manage: bool,
    pub created: i64,
    pub revoked: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
pub struct NewKey {
    /// Shown this once.
    pub key: String,
    #[serde(flatten)]
    pub details: Key,
}

/// Whoever has shown a key that is in force.
pub struct Holder {
    pub account: String,
    pub key_id: String,
    pub manage: bool,
    pub requests_per_minute: Option<i64>,
}

type Row = (String, String, String, String, i64, i64, Option<i64>);

fn from_row((id, account, name, hint, manages, created, revoked): Row) -> Key {
    Key { id, account, name, hint, manage: manages != 0, created, revoked }
}

pub fn new_secret() -> String {
    format!("sk-tallow-{:032x}{:016x}", rand::random::<u128>(), rand::random::<u64>())
}

fn hash(secret: &[u8]) -> String {
    blake3::hash(secret).to_string()
}

impl Ledger {
    /// Always asks the database, so that a key revoked by any process stops working at once.
    pub async fn holder(&self, secret: &[u8]) -> Result<Option<Holder>> {
        let query = sqlx::query_as(
            "SELECT account, id, manages, requests_per_minute FROM api_keys JOIN accounts ON accounts.name = account
            WHERE hash = $1 AND revoked IS NULL",
        );
        let row: Option<(_, _, i64, _)> = self.query(|pool| query.bind(hash(secret)).fetch_optional(pool)).await?;
        Ok(row.map(|(account, key_id, manages, requests_per_minute)| Holder {
            account,
            key_id,
            manage: manages != 0,
            requests_per_minute,
        }))
    }

    pub async fn create_key(&self, account: &str, name: &str, manage: bool) -> Result<NewKey> {
        check_name("a key's name", name, true)?;
        self.change(Lane::Durable, account, |transaction| create_key(transaction, account, name, manage)).await
    }

    /// Those in force, and then as many revoked ones, newest first.
    pub async fn keys(&self, account: &str) -> Result<Vec<Key>> {
        self.account(account, now()).await?;
        let query = sqlx::query_as(
            "SELECT id, account, name, hint, manages, created, revoked FROM api_keys WHERE account = $1
            ORDER BY revoked IS NOT NULL, created DESC, id LIMIT $2",
        );
        let rows = self.query(|pool| query.bind(account).bind(2 * MAX_LIVE_KEYS).fetch_all(pool)).await?;
        Ok(rows.into_iter().map(from_row).collect())
    }

    /// Takes a key's id, or the key itself. With an `account`, no other's key is found.
    pub async fn revoke_key(&self, key: &str, account: Option<&str>) -> Result<Key> {
        let update = sqlx::query_as(
            "UPDATE api_keys SET revoked = COALESCE(revoked, $1) WHERE (id = $2 OR hash = $3) AND account = COALESCE($4, account)
            RETURNING id, account, name, hint, manages, created, revoked",
        );
        let update = update.bind(now()).bind(key).bind(hash(key.as_bytes())).bind(account);
        let revoke = |mut transaction: Transaction| async move {
            let row = update.fetch_optional(&mut *transaction).await?;
            transaction.commit().await?;
            row.map(from_row).ok_or_else(|| Error::NotFound("there is no such key".into()))
        };
        // No balance is read, so no account need be locked.
        self.change(Lane::Durable, "", revoke).await
    }
}

async fn create_key(mut transaction: Transaction, account: &str, name: &str, manage: bool) -> Result<NewKey> {
    find_customer(&mut *transaction, account).await?;
    let live = sqlx::query_scalar("SELECT COUNT(*) FROM api_keys WHERE account = $1 AND revoked IS NULL").bind(account);
    if MAX_LIVE_KEYS <= live.fetch_one(&mut *transaction).await? {
        return Err(Error::Invalid(format!("an account may have {MAX_LIVE_KEYS} keys: revoke one first")));
    }
    let key = new_secret();
    let (id, hint) = (format!("key_{:016x}", rand::random::<u64>()), key[key.len() - 4..].to_owned());
    let details = from_row((id, account.into(), name.into(), hint, manage.into(), now(), None));
    let insert = sqlx::query("INSERT INTO api_keys VALUES ($1, $2, $3, $4, $5, $6, $7, NULL)");
    let insert = insert.bind(&details.id).bind(account).bind(hash(key.as_bytes())).bind(&details.hint).bind(name);
    insert.bind(i64::from(manage)).bind(details.created).execute(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(NewKey { key, details })
}
