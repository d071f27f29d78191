//! Downloads what a client names by URL, without becoming its way into the server's own network.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, StatusCode, Url, redirect};

use crate::address::is_reachable;
use crate::{USER_AGENT, read_body, root_cause};

const MAX_BYTES: usize = 20 << 20;
const MAX_REDIRECTS: usize = 3;
const MAX_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("it is not an http or https URL")]
    NotHttp,
    /// One message for both, so that it tells nothing of a private network's names.
    #[error("its host is unknown, or its address is not public")]
    NotPublic,
    #[error("it redirects more than {MAX_REDIRECTS} times")]
    Redirects,
    #[error("it is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it took over {MAX_TIME:?}")]
    TooSlow,
    #[error("its host answered {0}")]
    Status(StatusCode),
    #[error("{0}")]
    Transfer(String),
}

pub struct Fetcher {
    /// Made at the first use, as that fails on a machine without root certificates.
    client: OnceLock<Result<Client, String>>,
    guard: Guard,
}

/// Holds the networks that are allowed although they are not public.
#[derive(Clone)]
struct Guard(Arc<[IpNet]>);

impl Fetcher {
    pub fn new(allowed: &[IpNet]) -> Self {
        Self { client: OnceLock::new(), guard: Guard(allowed.into()) }
    }

    fn connect(&self) -> reqwest::Result<Client> {
        let checker = self.guard.clone();
        let redirects = redirect::Policy::custom(move |attempt| match checker.check(attempt.url()) {
            _ if attempt.previous().len() > MAX_REDIRECTS => attempt.error(FetchError::Redirects),
            Ok(()) => attempt.follow(),
            Err(refusal) => attempt.error(refusal),
        });
        // A proxy would resolve names itself, unchecked.
        let client = Client::builder().no_proxy().dns_resolver(self.guard.clone()).redirect(redirects).referer(false);
        client.timeout(MAX_TIME).pool_max_idle_per_host(0).user_agent(USER_AGENT).build()
    }

    pub async fn fetch(&self, url: &str) -> Result<Vec<u8>, FetchError> {
        let url = Url::parse(url).map_err(|_| FetchError::NotHttp)?;
        self.guard.check(&url)?;
        let client = self.client.get_or_init(|| self.connect().map_err(root_cause)).clone();
        let response = client.map_err(FetchError::Transfer)?.get(url).send().await?;
        if !response.status().is_success() {
            return Err(FetchError::Status(response.status()));
        }
        read_body(response, MAX_BYTES).await?.ok_or(FetchError::TooLarge)
    }
}

impl Guard {
    /// A host that is written as an address never reaches the resolver.
    fn check(&self, url: &Url) -> Result<(), FetchError> {
        let host = url.host_str().filter(|_| ["http", "https"].contains(&url.scheme())).ok_or(FetchError::NotHttp)?;
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) if !is_reachable(address, &self.0) => Err(FetchError::NotPublic),
            _ => Ok(()),
        }
    }
}

/// The addresses that are checked are the very ones that are dialled, so a name can't change its answer in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let allowed = Arc::clone(&self.0);
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await.into_iter().flatten();
            let found: Vec<SocketAddr> = found.filter(|address| is_reachable(address.ip(), &allowed)).collect();
            if found.is_empty() { Err(FetchError::NotPublic.into()) } else { Ok(Box::new(found.into_iter()) as Addrs) }
        })
    }
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() { Self::TooSlow } else { Self::Transfer(root_cause(error)) }
    }
}
