//! How large a request is, which is known long before its prompt is.

use serde_json::Value;

use crate::{Input, Message, OutputFormat, Part, Request, Syntax, Tool, ToolCall};

/// Some templates indent JSON, which can make it hundreds of times as long.
const INDENT: usize = 4;

impl Request {
    /// Roughly the most text that it can put into a prompt, without that of its files.
    pub fn text_bytes(&self) -> usize {
        let schema = if let OutputFormat::JsonSchema { schema, .. } = &self.format { Some(schema) } else { None };
        let json = self.template_arguments.values().chain(schema).map(|value| json_bytes(value, 0));
        json.chain(self.messages.iter().map(Message::text_bytes)).chain(self.all_tools().map(tool_bytes)).sum()
    }
}

impl Message {
    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        let attached = self.parts().iter().filter(|part| !matches!(part, Part::Text(_))).map(Part::bytes);
        // Parsed JSON takes several times the room of its text.
        let tools = self.tools().iter().map(|tool| 8 * tool_bytes(tool));
        let calls = if let Self::Assistant(turn) = self { &turn.calls[..] } else { &[] };
        let frames = size_of::<Self>() + size_of_val(self.parts()) + size_of_val(calls);
        frames + self.text_bytes() + attached.chain(tools).sum::<usize>()
    }

    fn text_bytes(&self) -> usize {
        let own = match self {
            Self::System(text) | Self::ToolResult { call_id: text, .. } => text.len(),
            Self::Assistant(turn) => {
                turn.reasoning.len() + turn.text.len() + turn.calls.iter().map(call_bytes).sum::<usize>()
            }
            Self::User(_) | Self::Tools(_) => 0,
        };
        own + self.parts().iter().filter(|part| matches!(part, Part::Text(_))).map(Part::bytes).sum::<usize>()
    }
}

fn call_bytes(ToolCall { id, name, input: Input::Json(input) | Input::Text(input) }: &ToolCall) -> usize {
    id.len() + name.to_string().len() + input.len()
}

fn tool_bytes(Tool { name, description, syntax }: &Tool) -> usize {
    let syntax = match syntax {
        Syntax::Json { schema, .. } => schema.as_ref().map_or(0, |schema| json_bytes(schema, 0)),
        Syntax::Regex(grammar) | Syntax::Lark(grammar) => grammar.len(),
        Syntax::Text => 0,
    };
    name.to_string().len() + description.as_ref().map_or(0, String::len) + syntax
}

fn json_bytes(value: &Value, depth: usize) -> usize {
    let own = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| json_bytes(item, depth + 1)).sum(),
        Value::Object(fields) => fields.iter().map(|(key, item)| key.len() + json_bytes(item, depth + 1)).sum(),
        _ => 1,
    };
    depth * INDENT + own
}
