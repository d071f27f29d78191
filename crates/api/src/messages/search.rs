//! The results of a web search, on their way out and when they come back as history.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tallow_chat::{SearchFailure, Source};

use crate::seal::{seal, unseal};

const CITED_CHARACTERS: usize = 150;
const ERROR_CODES: [(SearchFailure, &str); 5] = [
    (SearchFailure::EmptyQuery, "invalid_tool_input"),
    (SearchFailure::LongQuery, "query_too_long"),
    (SearchFailure::UsedUp, "max_uses_exceeded"),
    (SearchFailure::RateLimited, "too_many_requests"),
    (SearchFailure::Unavailable, "unavailable"),
];

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a list of search results, or an error")]
pub enum SearchOutcome {
    Results(Vec<SearchResult>),
    Error { r#type: String, error_code: String },
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct SearchResult {
    r#type: String,
    url: String,
    title: String,
    /// What the model was shown of the page.
    encrypted_content: String,
    page_age: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct WebCitation {
    r#type: &'static str,
    url: String,
    title: String,
    cited_text: String,
    encrypted_index: String,
}

impl From<Result<Vec<Source>, SearchFailure>> for SearchOutcome {
    fn from(outcome: Result<Vec<Source>, SearchFailure>) -> Self {
        let result = |Source { url, title, snippet }| SearchResult {
            r#type: "web_search_result".into(),
            url,
            title,
            encrypted_content: seal(&snippet),
            page_age: None,
        };
        match outcome {
            Ok(sources) => Self::Results(sources.into_iter().map(result).collect()),
            Err(failure) => {
                let code =
                    ERROR_CODES.iter().find(|(known, _)| *known == failure).map_or("unavailable", |known| known.1);
                Self::Error { r#type: "web_search_tool_result_error".into(), error_code: code.into() }
            }
        }
    }
}

impl From<SearchOutcome> for Result<Vec<Source>, SearchFailure> {
    fn from(outcome: SearchOutcome) -> Self {
        let source = |SearchResult { url, title, encrypted_content, .. }| Source {
            url,
            title,
            snippet: unseal(&encrypted_content).unwrap_or_default(),
        };
        match outcome {
            SearchOutcome::Results(results) => Ok(results.into_iter().map(source).collect()),
            SearchOutcome::Error { error_code, .. } => Err(ERROR_CODES
                .iter()
                .find(|(_, code)| *code == error_code)
                .map_or(SearchFailure::Unavailable, |known| known.0)),
        }
    }
}

impl From<Source> for WebCitation {
    fn from(Source { url, title, snippet }: Source) -> Self {
        let cited_text = snippet.chars().take(CITED_CHARACTERS).collect();
        Self { r#type: "web_search_result_location", encrypted_index: seal(&url), url, title, cited_text }
    }
}
