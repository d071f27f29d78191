//! The parts of a conversation.

use crate::{Content, Event, Part, Tool, ToolCall};

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    System(String),
    User(Content),
    Assistant(Turn),
    ToolResult {
        call_id: String,
        content: Content,
        /// Tools that can be called from here on. They are described in place, which keeps the prompt's head cached.
        found_tools: Vec<Tool>,
    },
    /// Tools that the client adds in the course of the conversation.
    Tools(Vec<Tool>),
}

/// What the model said, in one go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCall>,
}

/// A conversation that grows by a request's events.
#[derive(Default)]
pub struct Log {
    pub messages: Vec<Message>,
    /// What has been said since the last of them.
    pub turn: Turn,
}

impl Message {
    pub fn tool_result(call_id: String, content: Content) -> Self {
        Self::ToolResult { call_id, content, found_tools: Vec::new() }
    }

    /// Joins the messages that are parts of one turn: its reasoning, its text and each of its calls.
    pub fn join_turns(messages: &mut Vec<Self>) {
        messages.dedup_by(|later, earlier| match (earlier, later) {
            (Self::Assistant(turn), Self::Assistant(more)) if turn.text.is_empty() || more.text.is_empty() => {
                turn.reasoning += &more.reasoning;
                turn.text += &more.text;
                turn.calls.append(&mut more.calls);
                true
            }
            _ => false,
        });
    }

    pub fn tools(&self) -> &[Tool] {
        match self {
            Self::ToolResult { found_tools: tools, .. } | Self::Tools(tools) => tools,
            _ => &[],
        }
    }

    pub fn parts(&self) -> &[Part] {
        if let Self::User(content) | Self::ToolResult { content, .. } = self { &content.0 } else { &[] }
    }

    pub fn parts_mut(&mut self) -> &mut [Part] {
        if let Self::User(content) | Self::ToolResult { content, .. } = self { &mut content.0 } else { &mut [] }
    }
}

impl Turn {
    pub fn record(&mut self, event: &Event) {
        match event {
            Event::Reasoning(text) => self.reasoning += text,
            Event::Text { text, .. } => self.text += text,
            Event::ToolCall(call) => self.calls.push(call.clone()),
            _ => {}
        }
    }
}

impl Log {
    pub fn record(&mut self, event: &Event) {
        match event {
            Event::Searched(search) => self.messages.extend(search.after(std::mem::take(&mut self.turn))),
            other => self.turn.record(other),
        }
    }
}
