//! The commands that work on the ledger, whether or not a server is running.

use std::io::Write;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde::Serialize;
use tallow_ledger::{Account, DEFAULT_LEASE_SECONDS, Key, Ledger, Money, OWNER, Plan, now};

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
        /// Only this one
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
    Backup { file: PathBuf },
}

#[derive(Subcommand)]
pub enum AccountCommand {
    /// Create an account
    Create {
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
        name: String,
        #[arg(value_name = "USD", allow_negative_numbers = true)]
        amount: Money,
        /// A repeat with the same key adds nothing
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
    /// Change an account's plan
    Set {
        name: String,
        #[command(flatten)]
        plan: PlanOptions,
    },
}

#[derive(Args)]
pub struct PlanOptions {
    /// What it may spend each day before its credit
    #[arg(long, value_name = "USD")]
    daily_allowance: Option<Money>,
    /// Its requests each day to models that are metered per call
    #[arg(long, value_name = "N")]
    daily_calls: Option<u32>,
    /// Its own rate limit; 0 for the server's
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<u32>,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key, and print it this once
    Create {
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
        /// Only this one's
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
    json: bool,
}

pub async fn run(command: Command, data_dir: &Path, database: Option<String>) -> Result<()> {
    // With a mistyped folder, a backup would copy a new and empty ledger, and pass for a good one.
    let is_backup = matches!(command, Command::Backup { .. }) && database.is_none();
    ensure!(!is_backup || data_dir.exists(), "there is no data folder {} to back up", data_dir.display());
    let ledger = open(data_dir, database, DEFAULT_LEASE_SECONDS).await?;
    let outcome = carry_out(command, &ledger).await;
    ledger.close().await;
    outcome
}

pub async fn open(data_dir: &Path, database: Option<String>, lease_seconds: u32) -> Result<Ledger> {
    Ok(match database {
        Some(url) => Ledger::connect(url.trim(), lease_seconds).await?,
        None => Ledger::open(data_dir).await?,
    })
}

async fn carry_out(command: Command, ledger: &Ledger) -> Result<()> {
    match command {
        Command::Account(command) => account(command, ledger).await,
        Command::Key(command) => key(command, ledger).await,
        Command::Usage { account, days, output } => usage(account, days, output, ledger).await,
        Command::RollUp { keep_days } => {
            let requests = ledger.roll_up(keep_days.get().into(), now()).await?;
            Ok(writeln!(std::io::stdout(), "Rolled up {requests} requests")?)
        }
        Command::Backup { file } => {
            ledger.back_up(&file).await?;
            Ok(writeln!(std::io::stdout(), "Copied {} accounts to {}", ledger.accounts().await?.len(), file.display())?)
        }
    }
}

async fn account(command: AccountCommand, ledger: &Ledger) -> Result<()> {
    let plan = |PlanOptions { daily_allowance, daily_calls, requests_per_minute }| Plan {
        daily_allowance,
        daily_calls,
        requests_per_minute,
    };
    let one = |account| (vec![account], Output::default());
    let (accounts, output) = match command {
        AccountCommand::Create { name, credit, plan: own } => {
            one(ledger.create_account(&name, credit, plan(own)).await?)
        }
        AccountCommand::Credit { name, amount, idempotency_key } => {
            one(ledger.add_credit(&name, amount, idempotency_key.as_deref()).await?)
        }
        AccountCommand::Set { name, plan: own } => one(ledger.set_plan(&name, plan(own)).await?),
        AccountCommand::List(output) => (ledger.accounts().await?, output),
    };
    output.print(&accounts, "ACCOUNT\tCREDIT\tALLOWANCE LEFT\tRESERVED\tCALLS LEFT\tPER MINUTE", |account| {
        let Account { name, daily_allowance, daily_calls, requests_per_minute, balance, .. } = account;
        let rate = requests_per_minute.map_or("default".into(), |rate| rate.to_string());
        let tallow_ledger::Balance { allowance, credit, reserved, calls } = balance;
        format!("{name}\t{credit}\t{allowance} of {daily_allowance}\t{reserved}\t{calls} of {daily_calls}\t{rate}")
    })
}

async fn key(command: KeyCommand, ledger: &Ledger) -> Result<()> {
    let (keys, output) = match command {
        KeyCommand::Create { account, manage, name } => {
            return Ok(writeln!(std::io::stdout(), "{}", ledger.create_key(&account, &name, manage).await?.key)?);
        }
        KeyCommand::Revoke { key } => (vec![ledger.revoke_key(key.trim(), None).await?], Output::default()),
        KeyCommand::List { account, output } => {
            let mut keys = Vec::new();
            for account in names(account, ledger).await? {
                keys.extend(ledger.keys(&account).await?);
            }
            (keys, output)
        }
    };
    output.print(
        &keys,
        "ID\tACCOUNT\tENDS IN\tSTATE\tNAME",
        |Key { id, account, name, hint, manage, revoked, .. }| {
            let state = revoked.map_or(if *manage { "managing" } else { "ordinary" }, |_| "revoked");
            format!("{id}\t{account}\t{hint}\t{state}\t{name}")
        },
    )
}

async fn usage(account: Option<String>, days: u16, output: Output, ledger: &Ledger) -> Result<()> {
    #[derive(Serialize)]
    struct Row {
        account: String,
        #[serde(flatten)]
        total: tallow_ledger::DailyTotal,
    }
    let mut rows = Vec::new();
    for account in names(account, ledger).await? {
        let totals = ledger.daily_totals(&account, days.into(), now()).await?;
        rows.extend(totals.into_iter().map(|total| Row { account: account.clone(), total }));
    }
    output.print(&rows, "ACCOUNT\tDATE\tMODEL\tREQUESTS\tPROMPT\tCACHED\tOUTPUT\tCOST", |Row { account, total }| {
        let tallow_ledger::DailyTotal { date, model, requests, tokens, cost } = total;
        let tallow_ledger::Tokens { prompt_tokens, cached_tokens, completion_tokens } = tokens;
        format!("{account}\t{date}\t{model}\t{requests}\t{prompt_tokens}\t{cached_tokens}\t{completion_tokens}\t{cost}")
    })
}

/// The one account that was asked for, or all of them.
async fn names(account: Option<String>, ledger: &Ledger) -> Result<Vec<String>> {
    Ok(match account {
        Some(name) => vec![ledger.account(&name, now()).await?.name],
        None => ledger.accounts().await?.into_iter().map(|account| account.name).chain([OWNER.into()]).collect(),
    })
}

impl Output {
    /// The columns of `header` and of each `line` are parted by tabs.
    fn print<T: Serialize>(&self, rows: &[T], header: &str, line: impl Fn(&T) -> String) -> Result<()> {
        let lines = match self.json {
            true => vec![serde_json::to_string_pretty(rows)?],
            false => [header.into()].into_iter().chain(rows.iter().map(line)).collect(),
        };
        let mut table = tabwriter::TabWriter::new(std::io::stdout());
        writeln!(table, "{}", lines.join("\n"))?;
        Ok(table.flush()?)
    }
}
