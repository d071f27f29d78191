//! Brave's Web Search API.

use reqwest::{Client, Url};
use serde::Deserialize;

use crate::search::{ask, endpoint};
use crate::{Hit, SearchError};

#[derive(Deserialize)]
struct Reply {
    /// Absent when nothing was found.
    web: Option<Web>,
}

#[derive(Deserialize)]
struct Web {
    results: Vec<Page>,
}

#[derive(Deserialize)]
struct Page {
    url: String,
    title: String,
    description: Option<String>,
}

pub async fn search(client: &Client, url: &Url, key: &str, query: &str) -> Result<Vec<Hit>, SearchError> {
    let request = client.get(endpoint(url, "res/v1/web/search")).header("X-Subscription-Token", key);
    let request = request.query(&[("q", query), ("result_filter", "web"), ("text_decorations", "false")]);
    let advice = |status| if matches!(status, 401 | 403 | 422) { ": check the key" } else { "" };
    let Reply { web } = ask(request, advice).await?;
    let plain = |html: &str| html_escape::decode_html_entities(html).into_owned();
    let hit = |Page { url, title, description }| Hit {
        url,
        title: plain(&title),
        snippet: plain(&description.unwrap_or_default()),
    };
    Ok(web.into_iter().flat_map(|web| web.results).map(hit).collect())
}
