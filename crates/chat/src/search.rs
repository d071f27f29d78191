//! Web search, as the model and the client see it: a tool that the server runs, and the sources that it finds.

use std::ops::Range;

use serde_json::{Value, json};

use crate::{Input, Message, Syntax, Tool, ToolCall, Turn};

/// A client's offer of the tool.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WebSearch {
    pub is_forced: bool,
    /// The client allows only a stored copy of the web, which we don't have.
    pub is_offline: bool,
    /// At zero, the tool is still in the prompt but can't be called.
    pub max_uses: Option<usize>,
    pub allowed_domains: Vec<String>,
    pub blocked_domains: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Search {
    pub id: String,
    pub query: String,
    pub outcome: Result<Vec<Source>, SearchFailure>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub url: String,
    pub title: String,
    pub snippet: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SearchFailure {
    EmptyQuery,
    LongQuery,
    UsedUp,
    RateLimited,
    Unavailable,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Citation {
    pub source: Source,
    /// In characters, within the text that has come since the last event of another kind.
    pub span: Range<usize>,
}

impl WebSearch {
    pub const NAME: &str = "web_search";

    pub fn tool() -> Tool {
        let query = json!({"type": "string", "description": "A few keywords"});
        let schema = json!({"type": "object", "properties": {"query": query}, "required": ["query"]});
        let description = "Searches the web, for facts that are recent or that you are unsure of. \
            When you use a result in your answer, give its URL.";
        Tool {
            name: Self::NAME.to_owned().into(),
            description: Some(description.into()),
            syntax: Syntax::Json { schema: Some(schema), strict: false },
        }
    }

    /// `None` if the call is to another tool.
    pub fn query_of(call: &ToolCall) -> Option<String> {
        let query = || call.arguments().get("query").and_then(Value::as_str).unwrap_or_default().to_owned();
        call.name.is(Self::NAME).then(query)
    }
}

impl Search {
    /// Ends `turn` with the call, and answers that.
    pub fn after(&self, mut turn: Turn) -> [Message; 2] {
        let input = Input::Json(json!({"query": self.query}).to_string());
        turn.calls.push(ToolCall { id: self.id.clone(), name: WebSearch::NAME.to_owned().into(), input });
        [Message::Assistant(turn), Message::tool_result(self.id.clone(), self.report().into())]
    }

    fn report(&self) -> String {
        let describe = |Source { url, title, snippet }: &Source| format!("Title: {title}\nURL: {url}\nText: {snippet}");
        match &self.outcome {
            Ok(sources) if sources.is_empty() => "The search found nothing.".into(),
            Ok(sources) => sources.iter().map(describe).collect::<Vec<_>>().join("\n\n"),
            Err(SearchFailure::EmptyQuery) => "Error: the query is empty.".into(),
            Err(SearchFailure::LongQuery) => "Error: the query is too long.".into(),
            Err(SearchFailure::UsedUp) => "Error: no searches are left.".into(),
            Err(SearchFailure::RateLimited | SearchFailure::Unavailable) => {
                "Error: search is not available now.".into()
            }
        }
    }
}

impl Citation {
    /// One for each place where `text` spells out a source's URL, and not just the start of a longer one.
    pub fn find(text: &str, sources: &[Source]) -> Vec<Self> {
        let (mut citations, mut read, mut characters) = (Vec::new(), 0, 0);
        for (at, _) in text.match_indices("http") {
            (characters, read) = (characters + text[read..at].chars().count(), at);
            let is_named = |source: &&Source| {
                let rest = text[at..].strip_prefix(source.url.trim_end_matches('/'));
                let rest = rest.map(|rest| rest.trim_start_matches(['/', '.', '?', '_', '-', '#']));
                rest.is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_alphanumeric()))
            };
            if let Some(source) = sources.iter().filter(is_named).max_by_key(|source| source.url.len()) {
                let url =
                    if text[at..].starts_with(&source.url) { &source.url } else { source.url.trim_end_matches('/') };
                citations.push(Self { source: source.clone(), span: characters..characters + url.chars().count() });
            }
        }
        citations
    }
}
