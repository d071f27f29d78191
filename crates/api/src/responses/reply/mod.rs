//! Builds the response from events, and tells the stream of each change.

mod calls;

use serde_json::json;
use tallow_chat::{Citation, Error, Event, Finish, Usage, new_id};

use super::object::{Annotation, Content, Notes, OutputItem, OutputPart, Response, Status};
use super::stream::{Fields, PartAt, Stream};
use crate::openai::{Logprob, UrlCitation};
use crate::seal::seal;
use crate::{ErrorBody, Frames, Writer, unix_time};

pub struct ResponsesWriter {
    response: Response,
    extras: Extras,
    stream: Stream,
    /// The item being written, which joins the response when it ends.
    open: Option<OutputItem>,
}

/// What the client asked for beyond the usual.
pub struct Extras {
    pub summary: bool,
    pub seal: bool,
    pub has_search: bool,
}

impl ResponsesWriter {
    pub fn new(response: Response, extras: Extras) -> Self {
        Self { response, extras, stream: Stream::default(), open: None }
    }

    fn report(&mut self, name: &str, out: &mut Frames) {
        self.stream.send(name, Fields { response: Some(&self.response), ..Fields::default() }, out);
    }

    fn report_item(&mut self, name: &str, out: &mut Frames) {
        let (output_index, item) = (Some(self.response.output.len()), self.open.as_ref());
        self.stream.send(name, Fields { output_index, item, ..Fields::default() }, out);
    }

    fn begin(&mut self, id_prefix: &str, content: Content, out: &mut Frames) {
        self.end(Status::Completed, out);
        self.open = Some(OutputItem { id: new_id(id_prefix), status: Status::InProgress, content });
        self.report_item("response.output_item.added", out);
    }

    fn content(&mut self) -> Option<&mut Content> {
        self.open.as_mut().map(|item| &mut item.content)
    }

    /// Changes each part of the open item, and then tells the stream.
    fn for_parts(&mut self, change: impl Fn(&mut OutputPart), mut tell: impl FnMut(&mut Stream, PartAt)) {
        let Some(OutputItem { id, content, .. }) = &mut self.open else { return };
        let (content, summary) = match content {
            Content::Reasoning { content, summary, .. } => (&mut content[..], &mut summary[..]),
            Content::Message { content, .. } => (&mut content[..], &mut [][..]),
            _ => return,
        };
        for part in content.iter_mut().chain(summary) {
            change(part);
            tell(&mut self.stream, PartAt { output_index: self.response.output.len(), item_id: id, part });
        }
    }

    fn begin_parts(&mut self, out: &mut Frames) {
        let (part, with_summary) =
            (|r#type, notes| OutputPart { r#type, text: String::new(), notes }, self.extras.summary);
        match self.content() {
            Some(Content::Reasoning { content, summary, .. }) => {
                content.push(part("reasoning_text", None));
                summary.extend(with_summary.then(|| part("summary_text", None)));
            }
            Some(Content::Message { content, .. }) => content.push(part("output_text", Some(Notes::default()))),
            _ => {}
        }
        self.for_parts(|_| {}, |stream, at| stream.begin_part(at, out));
    }

    fn extend(&mut self, text: &str, logprobs: &[Logprob], out: &mut Frames) {
        let change = |part: &mut OutputPart| {
            part.text += text;
            part.notes.iter_mut().for_each(|notes| notes.logprobs.extend_from_slice(logprobs));
        };
        self.for_parts(change, |stream, at| stream.extend_part(at, text, logprobs, out));
    }

    fn end(&mut self, status: Status, out: &mut Frames) {
        self.for_parts(|_| {}, |stream, at| stream.end_part(at, out));
        let Some(item) = &mut self.open else { return };
        item.status = status;
        if let Content::Reasoning { content, encrypted_content, .. } = &mut item.content {
            *encrypted_content = content.first().filter(|_| self.extras.seal).map(|part| seal(&part.text));
        }
        self.report_item("response.output_item.done", out);
        self.response.output.extend(self.open.take());
    }

    fn think(&mut self, text: &str, out: &mut Frames) {
        if !matches!(self.content(), Some(Content::Reasoning { .. })) {
            self.begin("rs_", Content::Reasoning { content: vec![], summary: vec![], encrypted_content: None }, out);
            self.begin_parts(out);
        }
        self.extend(text, &[], out);
    }

    fn say(&mut self, text: &str, logprobs: &[Logprob], out: &mut Frames) {
        if !matches!(self.content(), Some(Content::Message { .. })) {
            self.begin("msg_", Content::Message { role: "assistant", content: vec![] }, out);
            self.begin_parts(out);
        }
        self.extend(text, logprobs, out);
    }

    fn cite(&mut self, citations: &[Citation], out: &mut Frames) {
        let annotate = |citation: &Citation| Annotation {
            r#type: "url_citation",
            citation: UrlCitation::new(citation.clone(), 0),
        };
        let change = |part: &mut OutputPart| {
            part.notes.iter_mut().for_each(|notes| notes.annotations = citations.iter().map(annotate).collect());
        };
        self.for_parts(change, |stream, at| stream.annotate_part(at, out));
    }

    fn finish(&mut self, reason: &Finish, usage: Usage, out: &mut Frames) {
        if self.response.output.is_empty() && self.open.is_none() {
            self.say("", &[], out);
        }
        let is_cut = *reason == Finish::Length;
        self.response.status = if is_cut { Status::Incomplete } else { Status::Completed };
        self.end(self.response.status, out);
        self.response.incomplete_details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
        self.response.completed_at = (!is_cut).then(unix_time);
        self.response.usage = Some(usage.into());
        self.report(if is_cut { "response.incomplete" } else { "response.completed" }, out);
    }

    /// The specification's event is flat, and OpenAI's SDKs raise only on a nested `error`: this one is both.
    fn fail(&mut self, error: &Error, out: &mut Frames) {
        let problem = ErrorBody::from(error).error;
        let code = problem.code.as_ref().map_or("server_error", |code| code.code);
        let both = json!({"code": code, "message": problem.message, "param": null, "error": problem});
        self.stream.send("error", Fields { other: Some(&both), ..Fields::default() }, out);
        self.response.status = Status::Failed;
        self.response.error = Some(json!({"code": code, "message": problem.message}));
        self.report("response.failed", out);
    }
}

impl Writer for ResponsesWriter {
    type Reply = Response;

    fn id(&self) -> &str {
        &self.response.id
    }

    fn open(&mut self, _: usize, out: &mut Frames) {
        self.report("response.created", out);
        self.report("response.in_progress", out);
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Reasoning(text) => self.think(&text, out),
            Event::Text { text, scores } => self.say(&text, &Logprob::list(scores), out),
            Event::ToolCall(call) => self.call(call, out),
            Event::Searching { query, .. } => self.begin_search(query, out),
            Event::Searched(search) => self.end_search(search, out),
            Event::Cited(citations) => self.cite(&citations, out),
            Event::Finished { reason, usage } => self.finish(&reason, usage, out),
            Event::Failed(error) => self.fail(&error, out),
        }
    }

    /// Codex counts no comment as a sign of life.
    fn keep_alive(&mut self, out: &mut Frames) {
        self.response.briefly(|response| {
            self.stream.send("response.in_progress", Fields { response: Some(response), ..Fields::default() }, out);
        });
    }

    fn into_reply(self) -> Response {
        self.response
    }
}
