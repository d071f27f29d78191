//! The `tallow` command.

mod accounts;
mod check;
mod config;
mod connections;
mod cors;
mod hub;
mod inspect;
mod load;
mod memory;
mod outside;
mod owner_key;
mod placement;
mod progress;
mod serve;
mod source;
mod tls;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

/// A self-hosted LLM inference server.
#[derive(Parser)]
#[command(name = "tallow", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings, which the environment and flags override
    #[arg(long, global = true, env = "TALLOW_CONFIG", value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,
    /// Where the ledger and the owner key are kept [default: `tallow` in your data folder]
    #[arg(long, global = true, env = "TALLOW_DATA_DIR", value_name = "FOLDER", display_order = 100)]
    data_dir: Option<PathBuf>,
    /// Keep the ledger in PostgreSQL, where replicas can share it: postgres://user:password@host/name
    #[arg(long, global = true, env = "TALLOW_DATABASE", value_name = "URL", display_order = 100)]
    #[arg(hide_env_values = true, hide_default_value = true)]
    database: Option<String>,
    /// How log lines are written to standard error
    #[arg(long, global = true, env = "TALLOW_LOG_FORMAT", default_value = "text", display_order = 100)]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Load models and answer API requests
    Serve(Box<serve::Options>),
    /// Say whether a model is supported and what memory it needs, without reading its weights
    Inspect(inspect::Options),
    /// Compare a device's kernels with their references, and print a report
    Check(check::Options),
    #[command(flatten)]
    Ledger(accounts::Command),
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn main() -> ExitCode {
    let is_reader = std::env::args_os().skip(1).eq([tallow_media::FileReader::ARGUMENT]);
    match if is_reader { tallow_media::serve_reader().map_err(Into::into) } else { run().map(|()| ExitCode::SUCCESS) } {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let Arguments { command, data_dir, database, log_format, .. } =
        Arguments::from_arg_matches(&config::apply(Arguments::command())?.get_matches())?;
    start_log(log_format)?;
    let data_dir =
        data_dir.or_else(|| Some(dirs::data_dir()?.join("tallow"))).context("no home folder: pass --data-dir");
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(options) => serve::run(*options, &data_dir?, database).await,
            Command::Inspect(options) => inspect::run(options).await,
            Command::Check(options) => check::run(options),
            Command::Ledger(command) => accounts::run(command, &data_dir?, database).await,
        }
    });
    // Dropping the runtime would wait for a load that was interrupted.
    runtime.shutdown_background();
    outcome
}

fn start_log(format: LogFormat) -> Result<()> {
    let filter = EnvFilter::try_from_env("TALLOW_LOG").unwrap_or_else(|_| "error,tallow=info".into());
    // These lines can quote passwords.
    let filter = filter.add_directive("sqlx_postgres::options=off".parse()?);
    // Reporting that a line could not be written, on a full disk say, would panic.
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    let log = log.with_writer(std::io::stderr);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}
