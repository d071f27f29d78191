//! A request that may search the web: the searches that its model asks for, its further rounds, and its citations.

use std::sync::Arc;

use tallow_chat::{
    Answer, Citation, Error, Event, Log, Message, Part, Request, Result, Scope, Search, SearchFailure, Source,
    ToolChoice, Usage, WebSearch,
};
use tallow_engine::{CacheScope, Job};
use tallow_web::{Domains, Hit, SearchError, Searcher};

use crate::{ServedModel, prepare};

const MAX_SEARCHES: usize = 10;
/// With less of the context left, hardly one result would fit.
const LEAST_ROOM: usize = 128;

pub struct Research {
    searcher: Arc<Searcher>,
    pub model: ServedModel,
    scope: CacheScope,
    /// Without its messages, which are in the log. Its `max_tokens` is for all rounds together.
    request: Request,
    domains: Domains,
    log: Log,
    searches_left: usize,
    sources: Vec<Source>,
    /// The text since the last event of another kind.
    stretch: String,
    has_cited: bool,
    /// The id and the query of each search that this round has asked for.
    pub asked: Vec<(String, String)>,
    /// The model has called one of the client's tools, so there can be no further round.
    pub awaits_client: bool,
}

/// Puts the tool among the request's own, or withdraws the offer if it can't be met.
pub fn offer(request: &mut Request, is_set_up: bool) -> Result<()> {
    let Some(search) = request.web_search.take() else { return Ok(()) };
    let (is_alone, is_taken) =
        (request.all_tools().next().is_none(), request.all_tools().any(|tool| tool.name.is(WebSearch::NAME)));
    // Codex always offers it, so it is skipped among others. Alone or forced, a plain answer would pass for results.
    let is_needed = search.is_forced || is_alone && request.tool_choice != ToolChoice::None;
    match (is_set_up, search.is_offline) {
        (false, _) if is_needed => return Err(Error::invalid("web search is not set up on this server")),
        (_, true) if is_needed => return Err(Error::invalid("web search here needs external_web_access")),
        (true, false) if !is_taken => {
            domains(&search)?;
            if search.is_forced {
                request.tool_choice = ToolChoice::Named(WebSearch::NAME.into());
            }
            request.tools.push(WebSearch::tool());
            request.web_search = Some(search);
        }
        _ => {}
    }
    Ok(())
}

fn domains(search: &WebSearch) -> Result<Domains> {
    Domains::new(&search.allowed_domains, &search.blocked_domains).map_err(Error::invalid)
}

impl Research {
    /// `None` unless [`offer`] has given the request the tool. `limit` is its most tokens.
    pub fn new(
        searcher: &Arc<Searcher>,
        model: &ServedModel,
        scope: CacheScope,
        request: &Request,
        limit: usize,
    ) -> Option<Self> {
        let options = request.web_search.as_ref()?;
        let mut request = Request { max_tokens: Some(limit), ..request.clone() };
        let mut log = Log { messages: std::mem::take(&mut request.messages), ..Log::default() };
        if let Some(Message::Assistant(begun)) = log.messages.pop_if(|_| request.continues_turn) {
            (log.turn, request.continues_turn) = (begun, false);
        }
        // The first round meets any demand for a call.
        request.tool_choice = ToolChoice::Auto;
        Some(Self {
            searcher: Arc::clone(searcher),
            model: model.clone(),
            scope,
            searches_left: options.max_uses.unwrap_or(MAX_SEARCHES).min(MAX_SEARCHES),
            request,
            domains: domains(options).ok()?,
            log,
            sources: Vec::new(),
            stretch: String::new(),
            has_cited: false,
            asked: Vec::new(),
            awaits_client: false,
        })
    }

    pub fn may_search(&self) -> bool {
        self.searches_left > 0
    }

    /// A search that fails is the model's to deal with, and doesn't fail the request.
    pub async fn search(&mut self, id: String, query: String) -> Search {
        let Some(left) = self.searches_left.checked_sub(1) else {
            return Search { id, query, outcome: Err(SearchFailure::UsedUp) };
        };
        self.searches_left = left;
        let found = self
            .searcher
            .search(&query, &self.domains)
            .await
            .inspect_err(|error| tracing::warn!("a search failed: {error}"));
        let outcome = match found {
            Ok(hits) => {
                Ok(hits.into_iter().map(|Hit { url, title, snippet }| Source { url, title, snippet }).collect())
            }
            Err(SearchError::Empty) => Err(SearchFailure::EmptyQuery),
            Err(SearchError::TooLong) => Err(SearchFailure::LongQuery),
            Err(SearchError::RateLimited) => Err(SearchFailure::RateLimited),
            Err(SearchError::Unavailable(_)) => Err(SearchFailure::Unavailable),
        };
        Search { id, query, outcome }
    }

    /// Takes each event that the client is about to get, and returns any that must come before it.
    pub fn follow(&mut self, event: &Event) -> Option<Event> {
        self.log.record(event);
        self.awaits_client |= matches!(event, Event::ToolCall(_));
        match event {
            Event::Text { text, .. } => self.stretch += text,
            Event::Searched(Search { outcome: Ok(found), .. }) => {
                for source in found {
                    if self.sources.iter().all(|known| known.url != source.url) {
                        self.sources.push(source.clone());
                    }
                }
            }
            _ if !self.stretch.is_empty() => return self.cite(matches!(event, Event::Finished { .. })),
            _ => {}
        }
        None
    }

    /// An answer that names none of its sources is credited, as a whole, to all that the model was shown.
    fn cite(&mut self, is_last: bool) -> Option<Event> {
        let text = std::mem::take(&mut self.stretch);
        let mut citations = Citation::find(&text, &self.sources);
        self.has_cited |= !citations.is_empty();
        if is_last && !self.has_cited {
            let span = 0..text.chars().count();
            citations.extend(self.sources.iter().map(|source| Citation { source: source.clone(), span: span.clone() }));
        }
        (!citations.is_empty()).then_some(Event::Cited(citations))
    }

    /// The output limit of a round after the `last`, unless that or the context is used up.
    pub fn tokens_left(&self, earlier: Usage, last: Usage) -> Option<usize> {
        let left = self.request.max_tokens?.checked_sub((earlier + last).completion_tokens)?;
        let has_room = last.prompt_tokens + last.completion_tokens + LEAST_ROOM <= self.model.context_length();
        (left > 0 && has_room).then_some(left)
    }

    /// The work blocks.
    pub fn next_round(&self, max_tokens: usize) -> impl FnOnce() -> Result<(Job, Answer)> + use<> {
        let mut request = Request {
            messages: self.log.messages.clone(),
            max_tokens: Some(max_tokens),
            web_search: Some(WebSearch { max_uses: Some(self.searches_left), ..WebSearch::default() }),
            ..self.request.clone()
        };
        // The tool stays in the prompt, so the model must be told, or the grammar would turn its call into another.
        if let Some(Message::ToolResult { content, .. }) = request.messages.last_mut().filter(|_| !self.may_search()) {
            content.0.push(Part::Text("\nNo searches are left.".into()));
        }
        let (model, scope) = (self.model.clone(), self.scope);
        move || prepare::job(scope, &model, &request, model.format().shape(&request, Scope(scope.key()))?)
    }
}
