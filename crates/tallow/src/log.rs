//! Standard error, as text or as JSON.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;

const VARIABLE: &str = "TALLOW_LOG";
/// sqlx's lines can quote passwords, and hf-hub's only repeat the errors that it returns.
const SILENCED: &str = "sqlx_postgres::options=off,hf_hub::retry=off";
/// The target of what no filter may hide.
const ANNOUNCED: &str = "announced";

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn start(format: Format) -> Result<()> {
    let wanted = std::env::var(VARIABLE).ok().filter(|wanted| !wanted.is_empty());
    let filter = format!("{},{SILENCED},{ANNOUNCED}=info", wanted.as_deref().unwrap_or("error,tallow=info"));
    let filter = EnvFilter::try_new(filter).context(VARIABLE)?;
    // Reporting that a line could not be written, on a full disk say, would panic.
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    let log = log.with_writer(std::io::stderr);
    match FORMAT.get_or_init(|| format) {
        Format::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        Format::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Tells a server's user something on standard output. Collectors mix that into the log, so under JSON it is an event.
pub fn announce(text: &str) {
    match is_json() {
        true => tracing::info!(target: ANNOUNCED, "{}", text.trim_end()),
        false => drop(writeln!(std::io::stdout(), "{text}")),
    }
}

/// Reports the error that ends the program.
pub fn last_words(error: &anyhow::Error) {
    match is_json() && tracing::enabled!(tracing::Level::ERROR) {
        true => tracing::error!("{error:#}"),
        false => drop(writeln!(std::io::stderr(), "error: {error:#}")),
    }
}
