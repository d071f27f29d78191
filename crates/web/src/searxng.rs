//! SearXNG's search API.

use reqwest::{Client, Url};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::search::{ask, endpoint};
use crate::{Hit, SearchError};

/// At the start of a word, these choose engines, a language or a time limit, or redirect to another site.
const COMMANDS: [char; 3] = ['!', ':', '<'];

#[derive(Deserialize)]
struct Reply {
    results: Vec<Page>,
    #[serde(default)]
    unresponsive_engines: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct Page {
    url: Option<String>,
    title: Option<String>,
    content: Option<String>,
}

pub async fn search(client: &Client, url: &Url, query: &str) -> Result<Vec<Hit>, SearchError> {
    let words: Vec<_> = query.split_whitespace().map(|word| word.trim_start_matches(COMMANDS)).collect();
    let request = client.get(endpoint(url, "search")).query(&[("q", words.join(" ").as_str()), ("format", "json")]);
    let advice = |status| if status == 403 { ": add `json` to `search.formats` in SearXNG's settings.yml" } else { "" };
    let Reply { results, unresponsive_engines } = ask(request, advice).await?;
    // It answers 200 even when every engine has failed.
    if results.is_empty() && !unresponsive_engines.is_empty() {
        return Err(SearchError::Unavailable(format!("{} of SearXNG's engines failed", unresponsive_engines.len())));
    }
    let hit = |Page { url, title, content }| {
        Some(Hit { url: url?, title: title.unwrap_or_default(), snippet: content.unwrap_or_default() })
    };
    Ok(results.into_iter().filter_map(hit).collect())
}
