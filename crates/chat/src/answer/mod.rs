//! Turns generated tokens into events.

mod calls;
mod channels;
mod cursor;
mod speech;
mod stop;
mod utf8;

use std::sync::Arc;

use calls::CallReader;
pub use calls::CallSyntax;
pub use channels::{Channels, Place};
use speech::Speech;
pub use utf8::Utf8Stream;

use crate::{ChatFormat, Error, Event, Finish, Prompt, Result, Shape, TokenScore, TokenScores, Usage, Vocabulary};

/// A token's log probability, and the likeliest tokens with theirs.
pub type Scores = (f32, Vec<(u32, f32)>);

pub struct Answer {
    vocabulary: Arc<Vocabulary>,
    shape: Arc<Shape>,
    characters: Utf8Stream,
    channels: Channels,
    speech: Speech,
    calls: CallReader,
    has_called: bool,
    /// Whether a space that the first token starts with parts it from text in the prompt.
    continues_text: bool,
    /// Kept for the end: the reasoning in case it holds a call, and a JSON answer for its check.
    reasoning: String,
    json: String,
    pub usage: Usage,
}

impl Answer {
    pub(crate) fn new(
        format: &ChatFormat,
        shape: Arc<Shape>,
        channels: Channels,
        stop: &[String],
        prompt: &Prompt,
    ) -> Self {
        Self {
            vocabulary: Arc::clone(&format.vocabulary),
            characters: Utf8Stream::default(),
            continues_text: prompt.start == Place::Answer,
            channels,
            speech: Speech::new(if shape.schema.is_some() { Vec::new() } else { stop.to_vec() }),
            calls: CallReader::new(Arc::clone(&format.call_syntax), Arc::clone(&shape)),
            has_called: false,
            reasoning: String::new(),
            json: String::new(),
            shape,
            usage: Usage { prompt_tokens: prompt.tokens.len(), ..Usage::default() },
        }
    }

    /// Whether the next [`Self::push`] may run a validator, which can take a while.
    pub fn may_validate(&self, is_last: bool) -> bool {
        self.channels.place() == Place::Calls
            || is_last && (self.shape.schema.is_some() || !self.shape.tools.is_empty())
    }

    /// Takes the next token, and why it is the last if it is. Nothing may follow the last event.
    pub fn push(&mut self, token: u32, scores: Option<Scores>, end: Option<Finish>) -> Vec<Event> {
        let mut events = Vec::new();
        match self.read(token, scores, end, &mut events) {
            Ok(finish) => events.extend(finish.map(|reason| Event::Finished { reason, usage: self.usage })),
            Err(error) => events.push(Event::Failed(error)),
        }
        events
    }

    fn read(
        &mut self,
        token: u32,
        scores: Option<Scores>,
        end: Option<Finish>,
        events: &mut Vec<Event>,
    ) -> Result<Option<Finish>> {
        let mut piece = String::new();
        if end != Some(Finish::EndOfTurn) {
            piece = self
                .characters
                .push(self.vocabulary.text_bytes(token, self.usage.completion_tokens == 0 && !self.continues_text));
            if let Some(scores) = scores {
                self.speech.expect(spell(&self.vocabulary, token, scores), self.channels.undecided());
            }
        }
        if end.is_some() {
            piece += &self.characters.finish();
        }
        let was_reasoning = self.channels.place() == Place::Reasoning;
        let mut parts = self.channels.push(&piece);
        if end.is_some() {
            parts.extend(self.channels.finish());
        }
        self.usage.completion_tokens += 1;
        self.usage.reasoning_tokens += usize::from(was_reasoning || self.channels.place() == Place::Reasoning);
        if !piece.is_empty() {
            let said: usize =
                parts.iter().filter(|(place, _)| *place == Place::Answer).map(|(_, text)| text.len()).sum();
            self.speech.keep_scores_for(said + self.channels.undecided());
        }

        for (place, text) in parts {
            match place {
                Place::Reasoning => self.reason(text, events),
                Place::Calls => self.call(&text, events)?,
                _ => {
                    self.json.extend(self.shape.schema.is_some().then_some(text.as_str()));
                    let (event, stop) = self.speech.push(&text);
                    events.extend(event);
                    if let Some(stop) = stop {
                        return Ok(Some(Finish::StopString(stop)));
                    }
                }
            }
        }
        end.map(|end| self.finish(end, events)).transpose()
    }

    fn reason(&mut self, text: String, events: &mut Vec<Event>) {
        self.reasoning.extend((!self.shape.tools.is_empty()).then_some(text.as_str()));
        events.push(Event::Reasoning(text));
    }

    fn call(&mut self, mut text: &str, events: &mut Vec<Event>) -> Result<()> {
        events.extend(self.speech.finish());
        while let Some(call) = self.calls.push(std::mem::take(&mut text)) {
            events.push(Event::ToolCall(call?));
            self.has_called = true;
        }
        Ok(())
    }

    fn finish(&mut self, end: Finish, events: &mut Vec<Event>) -> Result<Finish> {
        events.extend(self.speech.finish());
        if end != Finish::EndOfTurn {
            return Ok(end);
        }
        let last_calls = match self.channels.place() {
            Place::Calls => Vec::from_iter(self.calls.finish()),
            // A model that makes its call before it closes its reasoning, and says no more, still means the call.
            _ if self.speech.is_empty() => self.calls.trailing_calls(&self.reasoning),
            _ => Vec::new(),
        };
        if self.has_called || !last_calls.is_empty() {
            events.extend(last_calls.into_iter().map(Event::ToolCall));
            return Ok(Finish::ToolCalls);
        }
        if self.channels.place() == Place::Calls {
            return Err(Error::misfit("call", &"it never ends"));
        }
        self.shape
            .schema
            .iter()
            .try_for_each(|schema| schema.check(&self.json))
            .map_err(|e| Error::misfit("answer", &e))?;
        Ok(end)
    }
}

fn spell(vocabulary: &Vocabulary, token: u32, (logprob, top): Scores) -> TokenScores {
    let score = |(token, logprob)| TokenScore { bytes: vocabulary.spelling(token).to_vec(), logprob };
    TokenScores { chosen: score((token, logprob)), top: top.into_iter().map(score).collect() }
}
