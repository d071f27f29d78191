//! A conversation as a template takes it. What the template would drop is written into plain messages instead.
//!
//! Each message depends only on those before it, so a conversation that grows keeps its prefix.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::UNFINISHED;
use super::abilities::{Abilities, CallForm};
use crate::control::{ControlTokens, SEAM};
use crate::dialect::{Dialect, PastCall};
use crate::template::dumps;
use crate::{Content, Image, MAX_NAME_BYTES, Message, OutputFormat, Part, Request, Tool, Turn};

/// Ends the last message when no tool may be called, as a model that is only stopped would write its call some other way.
const NO_CALLS: &str = "<system>\nAnswer without calling a tool.\n</system>";

pub struct Transcript<'a> {
    abilities: Abilities,
    dialect: &'a Dialect,
    control: &'a ControlTokens,
    shows_tools: bool,
    messages: Vec<Value>,
    /// The number and the tool of each call, by the client's id for it.
    calls: HashMap<&'a str, (usize, String)>,
    call_count: usize,
    images: Vec<Arc<Image>>,
}

impl<'a> Transcript<'a> {
    /// Returns the template's `messages` and `tools`, and an image for each [`SEAM`] in the messages.
    pub fn write(
        request: &'a Request,
        abilities: Abilities,
        dialect: &'a Dialect,
        control: &'a ControlTokens,
    ) -> (Vec<Value>, Vec<Value>, Vec<Arc<Image>>) {
        // Tools that may not be called stay in the prompt, which keeps it cached, if calls can be forbidden.
        let is_barred = request.bars_calls();
        let shows_tools = !is_barred || dialect.call_token(control).is_some();
        let (messages, calls, images) = Default::default();
        let mut this = Self { abilities, dialect, control, shows_tools, messages, calls, call_count: 0, images };
        let is_preamble = |message: &&Message| matches!(message, Message::System(_) | Message::Tools(_));
        let (preamble, rest) = request.messages.split_at(request.messages.iter().take_while(is_preamble).count());

        // Of two with one name, the grammar knows only the first.
        let mut seen = HashSet::new();
        let offered = request.tools.iter().chain(preamble.iter().flat_map(Message::tools));
        let offered: Vec<_> = offered.filter(|tool| shows_tools && seen.insert(&tool.name)).collect();
        let system_text =
            |message: &Message| if let Message::System(text) = message { Some(control.escape(text)) } else { None };
        let mut system: Vec<_> = preamble.iter().filter_map(system_text).collect();
        system.extend((!abilities.tools && !offered.is_empty()).then(|| this.offer(offered.iter().copied())));
        system.extend(this.format_note(&request.format));
        if !system.is_empty() {
            this.say(if abilities.leading_system { "system" } else { "user" }, system.join("\n\n"));
        }

        for run in rest.chunk_by(|a, b| matches!((a, b), (Message::ToolResult { .. }, Message::ToolResult { .. }))) {
            // Most templates show no ids, so only their order ties results to calls.
            let mut run: Vec<_> = run.iter().collect();
            run.sort_by_key(|message| match message {
                Message::ToolResult { call_id, .. } => {
                    this.calls.get(call_id.as_str()).map_or(usize::MAX, |call| call.0)
                }
                _ => 0,
            });
            run.into_iter().for_each(|message| this.message(message));
        }
        if let Some(Value::String(text)) = this.messages.last_mut().map(|last| &mut last["content"]) {
            match request.messages.last() {
                _ if request.continues_turn => text.push(UNFINISHED),
                Some(Message::Assistant(_)) => {}
                _ if is_barred && shows_tools => *text = paragraphs(std::mem::take(text), NO_CALLS),
                _ => {}
            }
        }
        let tools = offered.iter().filter(|_| abilities.tools).map(|tool| control.escape_json(&tool.definition()));
        (this.messages, tools.collect(), this.images)
    }

    fn message(&mut self, message: &'a Message) {
        match message {
            Message::System(text) => self.later_system(self.control.escape(text)),
            Message::Tools(_) if !self.shows_tools => {}
            Message::Tools(tools) => self.later_system(self.offer(tools)),
            Message::User(content) => {
                let text = self.content(content);
                self.say("user", text);
            }
            Message::Assistant(turn) => self.turn(turn),
            Message::ToolResult { call_id, content, found_tools } => {
                let found = (self.shows_tools && !found_tools.is_empty()).then(|| self.offer(found_tools));
                let text = paragraphs(self.content(content), &found.unwrap_or_default());
                self.result(call_id, text);
            }
        }
    }

    fn content(&mut self, Content(parts): &Content) -> String {
        let mut text = String::new();
        for (index, part) in parts.iter().enumerate() {
            match part {
                Part::Text(more) => {
                    text.extend(matches!(parts[..index], [.., Part::Text(_)]).then_some('\n'));
                    text += &self.control.escape(more);
                }
                Part::Image(image) => {
                    text.push(SEAM);
                    self.images.push(Arc::clone(image));
                }
                Part::Attachment(_) => debug_assert!(false, "an attachment has not been read"),
            }
        }
        text
    }

    fn say(&mut self, role: &str, text: String) {
        let joins = |last: &&mut Value| match last["role"].as_str() {
            Some("tool") => role == "user" && !self.abilities.user_after_result,
            earlier => earlier == Some(role) && !self.abilities.repeated_roles && last["tool_calls"].is_null(),
        };
        match self.messages.last_mut().filter(joins).map(|last| &mut last["content"]) {
            Some(Value::String(earlier)) => *earlier = paragraphs(std::mem::take(earlier), &text),
            _ => self.messages.push(Value::from_iter([("role", role.to_owned()), ("content", text)])),
        }
    }

    /// Adds fields to the last message.
    fn attach<const N: usize>(&mut self, fields: [(&str, Value); N]) {
        if let Some(Value::Object(last)) = self.messages.last_mut() {
            last.extend(fields.map(|(name, value)| (name.to_owned(), value)));
        }
    }

    fn later_system(&mut self, text: String) {
        if self.abilities.later_system {
            self.say("system", text);
        } else {
            self.say("user", format!("<system>\n{text}\n</system>"));
        }
    }

    fn turn(&mut self, turn: &'a Turn) {
        let mut calls = Vec::new();
        for call in &turn.calls {
            self.call_count += 1;
            // Each of its results repeats the name.
            let name = self.control.escape(&format!("{:.MAX_NAME_BYTES$}", call.name.to_string()));
            self.calls.insert(&call.id, (self.call_count, name.clone()));
            calls.push(PastCall {
                id: call_id(self.call_count),
                name,
                arguments: self.control.escape_fields(&call.arguments()),
            });
        }
        // Some clients leave reasoning in the model's text, and templates look for its markers there.
        // Within a frame, they would only break it.
        let markers =
            self.dialect.answer.is_none().then_some([self.dialect.thinking.open, self.dialect.thinking.close]);
        let restore = |text: String, marker| text.replace(&self.control.escape(marker), marker);
        let text = markers.into_iter().flatten().fold(self.control.escape(&turn.text), restore);
        match self.abilities.calls.filter(|_| !calls.is_empty()) {
            Some(form) => {
                self.say("assistant", text);
                self.attach([("tool_calls", calls.iter().map(|call| native_call(call, form)).collect())]);
            }
            None => self.say("assistant", paragraphs(text, &self.dialect.write_calls(&calls))),
        }
        if !turn.reasoning.is_empty() {
            // The turn may have been joined to the one before it.
            let earlier = self.messages.last().and_then(|last| last["reasoning"].as_str()).unwrap_or_default();
            let reasoning = Value::from(paragraphs(earlier.into(), &self.control.escape(&turn.reasoning)));
            self.attach(["reasoning_content", "reasoning", "thinking"].map(|name| (name, reasoning.clone())));
        }
    }

    fn result(&mut self, id: &str, text: String) {
        if !self.abilities.results {
            return self.say("user", format!("<tool_response>\n{text}\n</tool_response>"));
        }
        let (number, name) = self.calls.get(id).cloned().unwrap_or_default();
        self.messages.push(json!({"role": "tool", "tool_call_id": call_id(number), "name": name}));
        self.attach([("content", text.into())]);
    }

    fn offer<'t>(&self, tools: impl IntoIterator<Item = &'t Tool>) -> String {
        let describe = |tool: &Tool| dumps(&self.control.escape_json(&tool.definition())) + "\n";
        let tools: String = tools.into_iter().map(describe).collect();
        let arguments = Map::from_iter([("ARGUMENT_NAME".to_owned(), "VALUE".into())]);
        let example = self.dialect.write_calls(&[PastCall { id: call_id(0), name: "TOOL_NAME".into(), arguments }]);
        format!("You can call these tools:\n<tools>\n{tools}</tools>\n\nTo call one, write:\n{example}")
    }

    fn format_note(&self, format: &OutputFormat) -> Option<String> {
        match format {
            OutputFormat::Text => None,
            OutputFormat::JsonObject => Some("Answer with one JSON object.".into()),
            OutputFormat::JsonSchema { schema, .. } => {
                Some(format!("Answer with JSON that fits this schema:\n{}", self.control.escape_json(schema)))
            }
        }
    }
}

/// Clients' ids vary between otherwise equal prompts, and Mistral's templates take only nine letters and digits.
pub fn call_id(number: usize) -> String {
    format!("call{:05}", number % 100_000)
}

pub fn native_call(call: &PastCall, form: CallForm) -> Value {
    let arguments = match form {
        CallForm::Object => Value::from(call.arguments.clone()),
        CallForm::JsonText => dumps(&call.arguments).into(),
    };
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
}

fn paragraphs(first: String, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    first + gap + second
}
