use tallow_chat::{Event, Finish, Turn, Usage, new_id};

use super::object::{ChatAnnotation, ChatCall, ChatChoice, ChatCompletion, Logprobs, Said, Utterance};
use crate::openai::{Logprob, UrlCitation};
use crate::{ErrorBody, Frames, Writer, unix_time};

const DONE: &str = "data: [DONE]\n\n";

pub struct ChatWriter {
    id: String,
    created: u64,
    model: String,
    turn: Turn,
    /// `None` unless they were asked for.
    logprobs: Option<Vec<Logprob>>,
    annotations: Vec<ChatAnnotation>,
    /// The bytes of the text that came before its last stretch.
    stretch_start: usize,
    end: Option<(Finish, Usage)>,
}

impl ChatWriter {
    pub fn new(model: &str, with_logprobs: bool) -> Self {
        let (id, logprobs) = (new_id("chatcmpl-"), with_logprobs.then(Vec::new));
        let (turn, annotations, stretch_start, end) = Default::default();
        Self { id, created: unix_time(), model: model.to_owned(), turn, logprobs, annotations, stretch_start, end }
    }

    fn completion(&self, said: Said, logprobs: Option<Vec<Logprob>>) -> ChatCompletion {
        let object = if matches!(said, Said::Delta(_)) { "chat.completion.chunk" } else { "chat.completion" };
        let finish_reason = self.end.as_ref().map(|(reason, _)| match reason {
            Finish::EndOfTurn | Finish::StopString(_) => "stop",
            Finish::ToolCalls => "tool_calls",
            Finish::Length => "length",
        });
        let logprobs = logprobs.map(|content| Logprobs { content, refusal: () });
        ChatCompletion {
            id: self.id.clone(),
            object,
            created: self.created,
            model: self.model.clone(),
            choices: [ChatChoice { index: 0, said, logprobs, finish_reason }],
            usage: self.end.as_ref().map(|&(_, usage)| usage.into()),
        }
    }

    fn send(&self, delta: Utterance, logprobs: Vec<Logprob>, out: &mut Frames) {
        out.data(&self.completion(Said::Delta(delta), Some(logprobs).filter(|logprobs| !logprobs.is_empty())));
    }
}

impl Writer for ChatWriter {
    type Reply = ChatCompletion;

    fn id(&self) -> &str {
        &self.id
    }

    fn open(&mut self, _: usize, out: &mut Frames) {
        self.send(
            Utterance { role: Some("assistant"), content: Some(String::new()), ..Utterance::default() },
            vec![],
            out,
        );
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        let (nothing, index) = (Utterance::default(), self.turn.calls.len());
        self.turn.record(&event);
        let stretch_start = self.stretch_start;
        if !matches!(event, Event::Text { .. }) {
            self.stretch_start = self.turn.text.len();
        }
        match event {
            // This format shows nothing of a search, so only a paragraph parts what is said before it and after.
            Event::Searching { .. } if !self.turn.text.is_empty() && !self.turn.text.ends_with('\n') => {
                self.write(Event::Text { text: "\n\n".into(), scores: Vec::new() }, out);
            }
            Event::Searching { .. } | Event::Searched(_) => {}
            Event::Cited(citations) => {
                let offset = self.turn.text[..stretch_start].chars().count();
                let annotate = |citation| ChatAnnotation {
                    r#type: "url_citation",
                    url_citation: UrlCitation::new(citation, offset),
                };
                self.annotations.extend(citations.into_iter().map(annotate));
            }
            Event::Reasoning(text) => self.send(Utterance { reasoning_content: Some(text), ..nothing }, vec![], out),
            Event::Text { text, scores } => {
                let logprobs = Logprob::list(scores);
                self.logprobs.iter_mut().for_each(|all| all.extend_from_slice(&logprobs));
                self.send(Utterance { content: Some(text), ..nothing }, logprobs, out);
            }
            Event::ToolCall(call) => {
                self.send(Utterance { tool_calls: vec![ChatCall::new(call, Some(index))], ..nothing }, vec![], out);
            }
            Event::Finished { reason, usage } => {
                self.end = Some((reason, usage));
                // All in one chunk, as the SDKs can join only lists whose items have an index.
                let annotations = self.annotations.clone();
                self.send(Utterance { content: Some(String::new()), annotations, ..nothing }, vec![], out);
                out.verbatim(DONE);
            }
            Event::Failed(error) => {
                out.data(&ErrorBody::from(&error));
                out.verbatim(DONE);
            }
        }
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.verbatim(": keep-alive\n\n");
    }

    fn into_reply(mut self) -> ChatCompletion {
        let (Turn { reasoning, text, calls }, logprobs) = (std::mem::take(&mut self.turn), self.logprobs.take());
        let message = Utterance {
            role: Some("assistant"),
            content: (!text.is_empty() || calls.is_empty()).then_some(text),
            reasoning_content: (!reasoning.is_empty()).then_some(reasoning),
            tool_calls: calls.into_iter().map(|call| ChatCall::new(call, None)).collect(),
            annotations: std::mem::take(&mut self.annotations),
        };
        self.completion(Said::Message(message), logprobs)
    }
}
