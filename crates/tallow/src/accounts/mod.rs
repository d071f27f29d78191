//! The commands that work on the ledger, whether or not a server is running.

mod arguments;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use arguments::Command;
use arguments::{AccountCommand, KeyCommand, Output, PlanOptions};
use serde::Serialize;
use tallow_ledger::{Account, Error, Key, Ledger, Money, OWNER, Plan, now};

/// A command doesn't know the replicas' `--lease-seconds`, so it takes none of them for dead.
const ENDLESS_LEASE: u32 = u32::MAX;

pub async fn run(command: Command, data_dir: &Path, database: Option<String>) -> Result<()> {
    // With a mistyped folder, a backup would copy a new and empty ledger, and pass for a good one.
    if database.is_none() && !Ledger::is_in(data_dir) {
        let (folder, advice) = (data_dir.display(), "give the server's --data-dir, --database or --config");
        let may_start = matches!(command, Command::Account(AccountCommand::Create { .. }));
        ensure!(may_start, "there is no ledger in {folder}: {advice}, or begin with `tallow account create`");
        tracing::info!("Starting a new ledger in {folder}");
    }
    let ledger = open(data_dir, database, ENDLESS_LEASE).await?;
    let outcome = carry_out(command, &ledger).await;
    ledger.close().await;
    outcome
}

pub async fn open(data_dir: &Path, database: Option<String>, lease_seconds: u32) -> Result<Ledger> {
    Ok(match database {
        Some(url) => Ledger::connect(url.trim(), lease_seconds).await?,
        None => Ledger::open(data_dir).await.context("can't use the data folder (choose another with --data-dir)")?,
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
            one(add_credit(&name, amount, idempotency_key, ledger).await?)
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

async fn add_credit(name: &str, amount: Money, key: Option<String>, ledger: &Ledger) -> Result<Account> {
    let key = key.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    match ledger.add_credit(name, amount, Some(&key)).await {
        Err(error @ Error::Storage(_)) => {
            Err(error).context(format!("it may have been added, so repeat it with --idempotency-key {key}"))
        }
        outcome => Ok(outcome?),
    }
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
