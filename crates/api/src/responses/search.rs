//! A web search's item, on its way out and when it comes back as history.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow_chat::{Search, Source};

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct SearchCall {
    action: Option<SearchAction>,
    /// What the model was shown. Sent back without them, the item is skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    results: Option<Vec<TextResult>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
struct SearchAction {
    r#type: Option<String>,
    query: Option<String>,
    queries: Option<Vec<String>>,
    sources: Option<Vec<Value>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
struct TextResult {
    r#type: Option<String>,
    url: Option<String>,
    title: Option<String>,
    snippet: Option<String>,
}

impl SearchCall {
    /// There are no `sources` until the search has succeeded.
    pub fn new(query: String, sources: Option<Vec<Source>>) -> Self {
        let urls = sources.as_ref().map(|all| all.iter().map(|one| json!({"type": "url", "url": one.url})).collect());
        let result = |Source { url, title, snippet }| TextResult {
            r#type: Some("text_result".into()),
            url: Some(url),
            title: Some(title),
            snippet: Some(snippet),
        };
        Self {
            action: Some(SearchAction {
                r#type: Some("search".into()),
                queries: Some(vec![query.clone()]),
                query: Some(query),
                sources: urls,
            }),
            results: sources.map(|sources| sources.into_iter().map(result).collect()),
        }
    }

    pub fn into_search(self, id: String) -> Option<Search> {
        let source = |TextResult { url, title, snippet, .. }| {
            Some(Source { url: url?, title: title.unwrap_or_default(), snippet: snippet.unwrap_or_default() })
        };
        Some(Search {
            id,
            query: self.action.and_then(|action| action.query.or(action.queries.map(|all| all.join("; "))))?,
            outcome: Ok(self.results?.into_iter().filter_map(source).collect()),
        })
    }
}
