//! How a family of models marks its reasoning and writes its calls. One description drives the parser, the grammar,
//! and the writing of past calls for templates that drop them.

mod known;
pub mod pattern;

pub use known::{DIALECTS, GENERIC};
use serde_json::{Map, Value};
use tallow_grammar::Spacing;

use crate::control::ControlTokens;
use crate::template::dumps;

/// Calls read `open start head ARGUMENTS end`, then any number of `between head ARGUMENTS end`, then `close`.
///
/// `head`, `between` and the keys are [patterns](pattern).
pub struct Dialect {
    pub name: &'static str,
    pub thinking: Thinking,
    /// Markers around the answer's text. Where there are any, text outside all markers is no part of the reply.
    pub answer: Option<Frame>,
    /// What the model writes before `open`, outside any frame. A pattern, which only a grammar needs.
    pub preface: &'static str,
    /// Empty if a call is known by its head alone.
    pub open: &'static str,
    pub start: &'static str,
    pub head: &'static str,
    pub arguments: Arguments,
    /// Whether the model writes keys in alphabetical order, and not in the schema's.
    pub sorts_keys: bool,
    pub end: &'static str,
    /// `None` if a turn holds one call at most.
    pub between: Option<&'static str>,
    pub close: &'static str,
}

pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// What we write for a model that is out of time to think.
    pub cut: &'static str,
}

pub struct Frame {
    pub open: &'static str,
    pub close: &'static str,
}

pub enum Arguments {
    Json(Spacing),
    /// One by one: a key, then a string as it is or any other value as JSON, then `end`.
    Tagged {
        text_key: &'static str,
        json_key: &'static str,
        end: &'static str,
        /// What stands in the place of no arguments at all.
        none: &'static str,
    },
}

/// A call from the history, with its text escaped.
pub struct PastCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Dialect {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        DIALECTS.iter().find(|dialect| dialect.name == name).ok_or_else(|| {
            let names: Vec<_> = DIALECTS.iter().map(|dialect| dialect.name).collect();
            format!("there is no dialect `{name}`, only {}", names.join(", "))
        })
    }

    /// Whether a token with this spelling is part of some marker.
    pub fn uses(&self, spelling: &str) -> bool {
        let Thinking { open, close, cut } = self.thinking;
        let mut markers = vec![open, close, cut, self.open, self.start, self.head, self.end, self.close];
        markers.extend(self.between.into_iter().chain(self.answer.iter().flat_map(|frame| [frame.open, frame.close])));
        if let Arguments::Tagged { text_key, json_key, end, .. } = self.arguments {
            markers.extend([text_key, json_key, end]);
        }
        markers.iter().any(|marker| marker.contains(spelling))
    }

    /// A token that opens calls and has no other use, so that to ban it is to forbid them.
    pub fn call_token(&self, control: &ControlTokens) -> Option<u32> {
        let Thinking { open, close, cut } = self.thinking;
        let others =
            [open, close, cut].into_iter().chain(self.answer.iter().flat_map(|frame| [frame.open, frame.close]));
        let is_shared = |spelling: &str| others.clone().any(|marker| marker.contains(spelling));
        control.find(self.open).find(|(_, place)| !is_shared(&self.open[place.clone()])).map(|(token, _)| token)
    }

    /// The pattern of all that comes before the first call's arguments.
    pub fn first_head(&self) -> String {
        [self.open, self.start, self.head].concat()
    }

    /// The same for each later call.
    pub fn next_head(&self) -> Option<String> {
        self.between.map(|between| [between, self.head].concat())
    }

    /// What must part a head from input that is written bare, which could otherwise pass for more of the name.
    pub fn gap_before_bare_input(&self) -> &'static str {
        if self.head.ends_with("{name}") { "\n" } else { "" }
    }

    /// Models sometimes leave out `open`. A head in JSON is plain enough to count without it, as the first thing said.
    /// Returns the pattern that gives such a call away, and the rest of the head.
    pub fn bare_head(&self) -> Option<(&'static str, &'static str)> {
        let is_plain = self.answer.is_none() && self.head.starts_with(r#"{""#);
        is_plain.then(|| self.head.split_at(self.head.trim_end_matches([':', ' ']).len()))
    }

    pub fn write_calls(&self, calls: &[PastCall]) -> String {
        let written = calls.iter().enumerate().map(|(index, call)| self.write_call(index, call) + self.end);
        written.chain((!calls.is_empty()).then(|| self.close.to_owned())).collect()
    }

    /// A call up to the end of its arguments.
    pub fn write_call(&self, index: usize, call: &PastCall) -> String {
        let head = self.next_head().filter(|_| index > 0).unwrap_or_else(|| self.first_head());
        let head = pattern::fill(&head, &[("name", &call.name), ("id", &call.id), ("index", &(index + 1).to_string())]);
        let arguments: String = match self.arguments {
            Arguments::Json(Spacing::Compact) => Value::from(call.arguments.clone()).to_string(),
            Arguments::Json(Spacing::Spaced) => dumps(&call.arguments),
            Arguments::Tagged { none, .. } if call.arguments.is_empty() => none.into(),
            Arguments::Tagged { text_key, json_key, end, .. } => {
                let write = |(key, value): (&String, &Value)| {
                    let (pattern, text) =
                        value.as_str().map_or((json_key, dumps(value)), |text| (text_key, text.into()));
                    pattern::fill(pattern, &[("key", key), ("type", type_name(value))]) + &text + end
                };
                call.arguments.iter().map(write).collect()
            }
        };
        head + &arguments
    }
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
