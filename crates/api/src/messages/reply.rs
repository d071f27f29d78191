use serde_json::json;
use serde_json::value::RawValue;
use tallow_chat::{Citation, Event, Finish, Input, Search, ToolCall, Usage, WebSearch, new_id};

use super::object::{MessagesReply, OutputBlock};
use super::search::WebCitation;
use crate::{ErrorBody, Frames, Writer};

/// Some clients drop a thinking block that has no signature. Ours come back whole, so there is nothing to sign.
const SIGNATURE: &str = "dGFsbG93";

pub struct MessagesWriter {
    reply: MessagesReply,
    /// Whether the last block is still being written.
    is_open: bool,
    /// The client wants no content.
    is_mute: bool,
}

impl MessagesWriter {
    pub fn new(model: &str, is_mute: bool) -> Self {
        let reply = MessagesReply {
            id: new_id("msg_"),
            r#type: "message",
            role: "assistant",
            model: model.to_owned(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Usage::default().into(),
        };
        Self { reply, is_open: false, is_mute }
    }

    fn begin(&mut self, block: OutputBlock, out: &mut Frames) {
        self.end_block(out);
        out.event("content_block_start", json!({"index": self.reply.content.len(), "content_block": block}));
        self.reply.content.push(block);
        self.is_open = true;
    }

    fn delta(&self, kind: &str, field: &str, text: impl serde::Serialize, out: &mut Frames) {
        out.event(
            "content_block_delta",
            json!({"index": self.reply.content.len() - 1, "delta": {"type": kind, field: text}}),
        );
    }

    fn end_block(&mut self, out: &mut Frames) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        if let Some(OutputBlock::Thinking { signature, .. }) = self.reply.content.last_mut() {
            *signature = SIGNATURE;
            self.delta("signature_delta", "signature", SIGNATURE, out);
        }
        out.event("content_block_stop", json!({"index": self.reply.content.len() - 1}));
    }

    fn think(&mut self, piece: &str, out: &mut Frames) {
        let Some(OutputBlock::Thinking { thinking, .. }) = self.reply.content.last_mut() else {
            self.begin(OutputBlock::Thinking { thinking: String::new(), signature: "" }, out);
            return self.think(piece, out);
        };
        thinking.push_str(piece);
        self.delta("thinking_delta", "thinking", piece, out);
    }

    fn say(&mut self, piece: &str, out: &mut Frames) {
        let Some(OutputBlock::Text { text, .. }) = self.reply.content.last_mut() else {
            self.begin(OutputBlock::Text { text: String::new(), citations: Vec::new() }, out);
            return self.say(piece, out);
        };
        text.push_str(piece);
        self.delta("text_delta", "text", piece, out);
    }

    fn call(&mut self, ToolCall { id, name, input }: ToolCall, out: &mut Frames) {
        let (Input::Json(json) | Input::Text(json)) = input;
        let raw = |json| RawValue::from_string(json).ok();
        self.begin(
            OutputBlock::ToolUse { id: id.replace("call_", "toolu_"), name: name.name, input: raw("{}".into()) },
            out,
        );
        self.delta("input_json_delta", "partial_json", &json, out);
        if let Some(OutputBlock::ToolUse { input, .. }) = self.reply.content.last_mut() {
            *input = raw(json);
        }
        self.end_block(out);
    }

    fn begin_search(&mut self, id: &str, query: String, out: &mut Frames) {
        let (id, arguments) = (server_id(id), json!({"query": query}));
        self.begin(OutputBlock::ServerToolUse { id, name: WebSearch::NAME, input: json!({}) }, out);
        self.delta("input_json_delta", "partial_json", arguments.to_string(), out);
        if let Some(OutputBlock::ServerToolUse { input, .. }) = self.reply.content.last_mut() {
            *input = arguments;
        }
        self.end_block(out);
    }

    fn end_search(&mut self, Search { id, outcome, .. }: Search, out: &mut Frames) {
        self.begin(OutputBlock::WebSearchToolResult { tool_use_id: server_id(&id), content: outcome.into() }, out);
        self.end_block(out);
    }

    /// A citation is about a whole block here, so each source needs only one.
    fn cite(&mut self, mut cited: Vec<Citation>, out: &mut Frames) {
        let mut seen = std::collections::HashSet::new();
        cited.retain(|citation| seen.insert(citation.source.url.clone()));
        let cited: Vec<_> = cited.into_iter().map(|citation| WebCitation::from(citation.source)).collect();
        cited.iter().for_each(|citation| self.delta("citations_delta", "citation", citation, out));
        if let Some(OutputBlock::Text { citations, .. }) = self.reply.content.last_mut() {
            citations.extend(cited);
        }
    }

    fn finish(&mut self, reason: Finish, usage: Usage, out: &mut Frames) {
        if self.reply.content.is_empty() && !self.is_mute {
            self.say("", out);
        }
        self.end_block(out);
        let (stop_reason, stop_sequence) = match reason {
            Finish::EndOfTurn => ("end_turn", None),
            Finish::StopString(stop) => ("stop_sequence", Some(stop)),
            Finish::ToolCalls => ("tool_use", None),
            Finish::Length => ("max_tokens", None),
        };
        self.reply.usage = usage.into();
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        out.event("message_delta", json!({"delta": delta, "usage": self.reply.usage}));
        out.event("message_stop", ());
        (self.reply.stop_reason, self.reply.stop_sequence) = (Some(stop_reason), stop_sequence);
    }
}

fn server_id(call_id: &str) -> String {
    call_id.replace("call_", "srvtoolu_")
}

impl Writer for MessagesWriter {
    type Reply = MessagesReply;

    fn id(&self) -> &str {
        &self.reply.id
    }

    /// What is cached is not known yet: the last event corrects the counts.
    fn open(&mut self, prompt_tokens: usize, out: &mut Frames) {
        self.reply.usage = Usage { prompt_tokens, ..Usage::default() }.into();
        out.event("message_start", json!({"message": self.reply}));
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Finished { usage, .. } if self.is_mute => self.finish(Finish::Length, usage, out),
            _ if self.is_mute && !event.is_last() => {}
            Event::Reasoning(text) => self.think(&text, out),
            Event::Text { text, .. } => self.say(&text, out),
            Event::ToolCall(call) => self.call(call, out),
            Event::Searching { id, query } => self.begin_search(&id, query, out),
            Event::Searched(search) => self.end_search(search, out),
            Event::Cited(citations) => self.cite(citations, out),
            Event::Finished { reason, usage } => self.finish(reason, usage, out),
            Event::Failed(error) => out.event("error", ErrorBody::from(&error)),
        }
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.event("ping", ());
    }

    fn into_reply(self) -> MessagesReply {
        self.reply
    }
}
