//! What the server asks of other hosts: images that clients name by URL, and web searches.

mod address;
mod brave;
mod domains;
mod fetch;
mod search;
mod searxng;

pub use domains::Domains;
pub use fetch::{FetchError, Fetcher};
pub use ipnet::IpNet;
pub use reqwest::Url;
pub use search::{Hit, Provider, SearchError, Searcher};

const USER_AGENT: &str = concat!("tallow/", env!("CARGO_PKG_VERSION"));

/// `None` if the body is longer than `limit`.
async fn read_body(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    if response.content_length().is_some_and(|length| length > limit as u64) {
        return Ok(None);
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

/// The deepest cause, which is the one that says something, and has no URL in it.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
