//! The `tallow` command.

mod accounts;
mod catalog;
mod check;
mod config;
mod connections;
mod cors;
mod hub;
mod inspect;
mod load;
mod log;
mod memory;
mod outside;
mod owner_key;
mod placement;
mod progress;
mod serve;
mod source;
mod tls;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Idle threads take work in turn, so given longer, all that one burst started would stay for good, with their stacks.
const IDLE_THREAD_TIME: Duration = Duration::from_millis(100);
const SHARED: &str = "For every command";
const FIRST_STEPS: &str = "\
First steps:
  tallow serve                  Download SmolLM3-3B (6 GB), serve it, and print a curl line to try
  tallow serve smollm2-135m     The same with a very small model (270 MB)
  tallow inspect ORG/NAME       See whether a model on the Hugging Face hub would run here";

/// A self-hosted LLM inference server.
#[derive(Parser)]
#[command(name = "tallow", version, after_help = FIRST_STEPS)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings, which the environment and flags override
    #[arg(long, global = true, env = "TALLOW_CONFIG", value_name = "FILE", help_heading = SHARED)]
    config: Option<PathBuf>,
    /// Where the ledger and the owner key are kept [default: `tallow` in your data folder]
    #[arg(long, global = true, env = "TALLOW_DATA_DIR", value_name = "FOLDER", help_heading = SHARED)]
    data_dir: Option<PathBuf>,
    /// Keep the ledger in PostgreSQL, where replicas can share it: postgres://user:password@host/name
    #[arg(long, global = true, env = "TALLOW_DATABASE", value_name = "URL", help_heading = SHARED)]
    #[arg(hide_env_values = true, hide_default_value = true)]
    database: Option<String>,
    /// How log lines are written to standard error
    #[arg(long, global = true, env = "TALLOW_LOG_FORMAT", default_value = "text", help_heading = SHARED)]
    log_format: log::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Load models and answer API requests
    #[command(after_help = serve::help())]
    Serve(Box<serve::Options>),
    /// Say whether a model is supported and what memory it needs, without reading its weights
    Inspect(inspect::Options),
    /// Compare a device's kernels with their references, and print a report
    Check(check::Options),
    #[command(flatten)]
    Ledger(accounts::Command),
}

fn main() -> ExitCode {
    let is_reader = std::env::args_os().skip(1).eq([tallow_media::FileReader::ARGUMENT]);
    match if is_reader { tallow_media::serve_reader().map_err(Into::into) } else { run().map(|()| ExitCode::SUCCESS) } {
        Ok(status) => status,
        Err(error) => {
            log::last_words(&error);
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let Arguments { command, data_dir, database, log_format, .. } =
        Arguments::from_arg_matches(&config::apply(Arguments::command())?.get_matches())?;
    log::start(log_format)?;
    let data_dir =
        data_dir.or_else(|| Some(dirs::data_dir()?.join("tallow"))).context("no home folder: pass --data-dir");
    let runtime =
        tokio::runtime::Builder::new_multi_thread().enable_all().thread_keep_alive(IDLE_THREAD_TIME).build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(options) => serve::run(*options, &data_dir?, database).await,
            Command::Inspect(options) => inspect::run(options).await,
            Command::Check(options) => check::run(options).await,
            Command::Ledger(command) => accounts::run(command, &data_dir?, database).await,
        }
    });
    // Dropping the runtime would wait for a load that was interrupted.
    runtime.shutdown_background();
    outcome
}
