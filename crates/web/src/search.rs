//! What is the same for every search provider: limits, failures, and the choice of results.

use std::time::Duration;

use reqwest::{Client, RequestBuilder, StatusCode, Url, header, redirect};
use serde::de::DeserializeOwned;

use crate::{Domains, USER_AGENT, brave, read_body, root_cause, searxng};

const MAX_TIME: Duration = Duration::from_secs(15);
const MAX_REPLY_BYTES: usize = 4 << 20;
/// Brave's limits, which serve for both.
const MAX_QUERY_CHARACTERS: usize = 400;
const MAX_QUERY_WORDS: usize = 50;
const MAX_HITS: usize = 5;
const MAX_URL_BYTES: usize = 1000;
const MAX_TITLE_CHARACTERS: usize = 200;
const MAX_SNIPPET_CHARACTERS: usize = 800;

pub enum Provider {
    Searxng { url: Url },
    Brave { url: Url, key: String },
}

pub struct Searcher {
    client: Client,
    provider: Provider,
}

#[derive(Debug)]
pub struct Hit {
    pub url: String,
    pub title: String,
    pub snippet: String,
}

/// No message holds the query or the key.
#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error("the query is empty")]
    Empty,
    #[error("the query is too long")]
    TooLong,
    #[error("the provider's rate limit or quota is used up")]
    RateLimited,
    #[error("{0}")]
    Unavailable(String),
}

impl Provider {
    pub const BRAVE_URL: &str = "https://api.search.brave.com";
}

impl Searcher {
    pub fn new(provider: Provider) -> reqwest::Result<Self> {
        // A redirect would take the key along.
        let client = Client::builder().redirect(redirect::Policy::none()).timeout(MAX_TIME).user_agent(USER_AGENT);
        Ok(Self { client: client.build()?, provider })
    }

    /// The best few results, of which there may be none.
    pub async fn search(&self, query: &str, domains: &Domains) -> Result<Vec<Hit>, SearchError> {
        let fits = |query: &str| {
            query.chars().count() <= MAX_QUERY_CHARACTERS && query.split_whitespace().count() <= MAX_QUERY_WORDS
        };
        if query.trim().is_empty() {
            return Err(SearchError::Empty);
        }
        // Not every engine heeds these, so the results are sifted in any case.
        let narrowed = query.to_owned() + &domains.operators();
        let query = [&narrowed, query].into_iter().find(|query| fits(query)).ok_or(SearchError::TooLong)?;
        let hits = match &self.provider {
            Provider::Searxng { url } => searxng::search(&self.client, url, query).await?,
            Provider::Brave { url, key } => brave::search(&self.client, url, key, query).await?,
        };
        let is_wanted = |hit: &Hit| hit.address().is_some_and(|url| domains.admit(&url));
        Ok(hits.into_iter().filter(is_wanted).take(MAX_HITS).map(Hit::tidy).collect())
    }
}

impl Hit {
    /// `None` unless it is a web page's, and fit to be shown.
    fn address(&self) -> Option<Url> {
        let is_plain = self.url.len() <= MAX_URL_BYTES && !self.url.contains(char::is_whitespace);
        Url::parse(&self.url).ok().filter(|url| is_plain && ["http", "https"].contains(&url.scheme()))
    }

    /// One line each, so that no page can pass itself off as a second result.
    fn tidy(self) -> Self {
        let line = |text: &str, most| Vec::from_iter(text.split_whitespace()).join(" ").chars().take(most).collect();
        let (title, snippet) = (line(&self.title, MAX_TITLE_CHARACTERS), line(&self.snippet, MAX_SNIPPET_CHARACTERS));
        Self { url: self.url, title, snippet }
    }
}

pub(crate) fn endpoint(base: &Url, path: &str) -> String {
    format!("{}/{path}", base.as_str().trim_end_matches('/'))
}

/// `advice` tells the operator what a status means with this provider.
pub(crate) async fn ask<T: DeserializeOwned>(
    request: RequestBuilder,
    advice: fn(u16) -> &'static str,
) -> Result<T, SearchError> {
    let failed = |error| SearchError::Unavailable(root_cause(error));
    let response = request.header(header::ACCEPT, "application/json").send().await.map_err(failed)?;
    match response.status() {
        StatusCode::OK => {
            let body = read_body(response, MAX_REPLY_BYTES).await.map_err(failed)?;
            let reply = body.and_then(|body| serde_json::from_slice(&body).ok());
            reply.ok_or_else(|| SearchError::Unavailable("the provider's reply is not a list of results".into()))
        }
        StatusCode::TOO_MANY_REQUESTS => Err(SearchError::RateLimited),
        status => Err(SearchError::Unavailable(format!("the provider answered {status}{}", advice(status.as_u16())))),
    }
}
