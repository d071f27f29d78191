//! How the commands that work on the ledger are written.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use tallow_ledger::Money;

#[derive(Subcommand)]
pub enum Command {
    /// Create and change accounts
    #[command(subcommand)]
    Account(AccountCommand),
    /// Make and revoke keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// Show what has been used, by account, day and model
    Usage {
        /// Only this account
        account: Option<String>,
        /// How many days, up to today in UTC
        #[arg(long, default_value_t = 30)]
        days: u16,
        #[command(flatten)]
        output: Output,
    },
    /// Keep only the daily totals of old requests
    RollUp {
        /// The days, up to today in UTC, whose requests stay listed one by one
        #[arg(long)]
        keep_days: NonZeroU16,
    },
    /// Copy the ledger to a new file
    Backup {
        /// Where to write it; no file is ever overwritten
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum AccountCommand {
    /// Create an account
    Create {
        /// What to call it
        name: String,
        /// Purchased credit to start with
        #[arg(long, value_name = "USD", default_value = "0")]
        credit: Money,
        #[command(flatten)]
        plan: PlanOptions,
    },
    /// List the accounts, with their balances
    List(Output),
    /// Add credit, or take it away with a negative amount
    Credit {
        /// The account
        name: String,
        /// How much, as in 5 or 0.25
        #[arg(value_name = "USD", allow_negative_numbers = true)]
        amount: Money,
        /// A repeat with the same key adds nothing
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
    /// Change an account's plan
    Set {
        /// The account
        name: String,
        #[command(flatten)]
        plan: PlanOptions,
    },
}

#[derive(Args)]
pub struct PlanOptions {
    /// What it may spend each day before its credit
    #[arg(long, value_name = "USD")]
    pub daily_allowance: Option<Money>,
    /// Its requests each day to models that are metered per call
    #[arg(long, value_name = "N")]
    pub daily_calls: Option<u32>,
    /// Its own rate limit; 0 for the server's
    #[arg(long, value_name = "N")]
    pub requests_per_minute: Option<u32>,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key, and print it this once
    Create {
        /// The account that it spends from
        account: String,
        /// Let it make and revoke its account's keys
        #[arg(long)]
        manage: bool,
        /// A name to know it by
        #[arg(long, default_value = "")]
        name: String,
    },
    /// List the keys
    List {
        /// Only this account's
        account: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Stop a key from working, at once
    Revoke {
        /// Its id, or the key itself
        key: String,
    },
}

#[derive(Args, Default)]
pub struct Output {
    /// Print JSON, and not a table
    #[arg(long)]
    pub json: bool,
}
