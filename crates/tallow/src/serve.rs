//! `tallow serve`: listen, load, announce, and stop when told to.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::http::HeaderValue;
use clap::value_parser;
use tallow_ledger::DEFAULT_LEASE_SECONDS;
use tallow_service::{Limits, Service};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::owner_key::OwnerKey;
use crate::{accounts, catalog, connections, cors, load, log, memory, outside, placement, tls};

/// How long the last frames and the last charges get, once requests have been cut off.
const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Speak HTTPS, with this certificate chain in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Sites whose pages may call the API from a browser, or `*`
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = cors::parse_origin)]
    cors_origins: Vec<HeaderValue>,
    /// Also serve /metrics here, with no key, as in 127.0.0.1:9090
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<String>,
    /// The rate limit of an account that has none of its own
    #[arg(long, value_name = "N", default_value_t = Limits::default().requests_per_minute, value_parser = value_parser!(u32).range(1..))]
    requests_per_minute: u32,
    /// Requests that may be queued or running at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().requests, value_parser = value_parser!(u32).range(1..=1 << 20))]
    max_requests: u32,
    /// The same, for one account
    #[arg(long, value_name = "N", default_value_t = Limits::default().account_requests, value_parser = value_parser!(u32).range(1..=1 << 20))]
    max_account_requests: u32,
    /// How long requests under way get to finish at shutdown
    #[arg(long, value_name = "N", default_value_t = 30)]
    drain_seconds: u32,
    /// With --database, how long another replica may be silent before its reservations are freed
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LEASE_SECONDS, value_parser = value_parser!(u32).range(3..))]
    lease_seconds: u32,
    #[command(flatten)]
    load: load::Options,
    #[command(flatten, next_help_heading = "Images and web search")]
    outside: outside::Options,
}

pub fn help() -> String {
    format!(
        "Catalog ids: {}\nThe key is TALLOW_API_KEY, or else is made on the first start, as owner.key in --data-dir.",
        catalog::ready_ids()
    )
}

pub async fn run(options: Options, data_dir: &Path, database: Option<String>) -> Result<()> {
    let Options { load, host, port, requests_per_minute, max_requests, max_account_requests, .. } = options;
    let tls = match (options.tls_cert, options.tls_key) {
        (Some(chain), Some(key)) => Some(tls::acceptor(&chain, &key)?),
        (None, None) => None,
        _ => bail!("TLS needs both --tls-cert and --tls-key"),
    };
    let key = OwnerKey::find_or_create(data_dir)?;
    let limits = Limits { requests_per_minute, requests: max_requests, account_requests: max_account_requests };
    let ledger = accounts::open(data_dir, database, options.lease_seconds).await?;
    let service = Arc::new(options.outside.equip(Service::new(ledger, Some(&key.secret), limits))?);

    // Listening starts before loading, so that /health can say that we are on the way.
    let cannot_listen = || format!("can't listen on {host}:{port} (choose another with --host or --port)");
    let listener = TcpListener::bind((host.as_str(), port)).await.with_context(cannot_listen)?;
    let (scheme, address) = (if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let mut router = tallow_server::router(Arc::clone(&service));
    if !options.cors_origins.is_empty() {
        router = router.layer(cors::layer(options.cors_origins));
    }
    let (stop, stopped) = watch::channel(());
    let (_keep_metrics, metrics_stopped) = watch::channel(());
    if let Some(address) = options.metrics_listen {
        let listener = TcpListener::bind(&address)
            .await
            .with_context(|| format!("can't listen on {address}, for --metrics-listen"))?;
        log::announce(&format!("Metrics at http://{}/metrics", listener.local_addr()?));
        tokio::spawn(connections::serve(
            listener,
            None,
            tallow_server::metrics_router(Arc::clone(&service)),
            metrics_stopped,
        ));
    }
    let mut server = tokio::spawn(connections::serve(listener, tls, router, stopped));

    let open = async {
        let (models, alarm) = load.models().await?;
        service.open(models);
        std::thread::Builder::new().name("memory".into()).spawn(memory::keep_releasing)?;
        announce(scheme, address, &key, &service)?;
        placement::failure(alarm).await
    };
    let failed_rank = tokio::select! {
        failure = open => Some(failure?),
        signal = interrupted() => signal.map(|()| None)?,
    };

    service.drain();
    drop(stop);
    if failed_rank.is_none() {
        tracing::info!("shutting down; interrupt again to cut off the requests under way");
    }
    let has_drained = failed_rank.is_none()
        && tokio::select! {
            outcome = timeout(Duration::from_secs(options.drain_seconds.into()), &mut server) => outcome.is_ok(),
            _ = interrupted() => false,
        };
    if !has_drained {
        service.cut_off();
        drop(timeout(LAST_WORDS, server).await);
    }
    drop(timeout(LAST_WORDS, service.close()).await);
    failed_rank.map_or(Ok(()), |failure| bail!(failure))
}

fn announce(scheme: &str, mut address: SocketAddr, key: &OwnerKey, service: &Service) -> Result<()> {
    log::announce(&format!("Listening on {scheme}://{address}. Open that for keys and usage, or try:\n"));
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let body = serde_json::json!({
        "model": service.model(&service.owner(), None)?.card.id,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "reasoning_effort": "none",
        "max_tokens": 100,
    });
    let (url, body) = (format!("{scheme}://{address}/v1/chat/completions"), body.to_string());
    // Only an IPv6 address has characters that a shell would read.
    let url = if address.is_ipv6() { shlex::try_quote(&url)? } else { url.as_str().into() };
    log::announce(&format!(
        "curl {url} -H \"Authorization: Bearer {}\" -d {}\n",
        key.in_shell,
        shlex::try_quote(&body)?
    ));
    Ok(())
}

async fn interrupted() -> Result<()> {
    #[cfg(unix)]
    {
        let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            signal = tokio::signal::ctrl_c() => Ok(signal?),
        }
    }
    #[cfg(not(unix))]
    Ok(tokio::signal::ctrl_c().await?)
}
