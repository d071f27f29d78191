//! Tools, and calls to them.

use std::fmt;

use serde_json::{Map, Value, json};

/// The one argument under which a model sees the text of a free-form tool.
pub(crate) const TEXT_ARGUMENT: &str = "input";
pub const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: ToolName,
    pub description: Option<String>,
    pub syntax: Syntax,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

/// What a tool takes.
#[derive(Clone, Debug, PartialEq)]
pub enum Syntax {
    /// An object. Unless `strict`, the schema steers the call but doesn't judge it.
    Json {
        schema: Option<Value>,
        strict: bool,
    },
    Text,
    Regex(String),
    Lark(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: ToolName,
    pub input: Input,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// An object, if the model wrote it. In a client's history it could be anything.
    Json(String),
    Text(String),
}

impl From<String> for ToolName {
    fn from(name: String) -> Self {
        Self { namespace: None, name }
    }
}

impl ToolName {
    /// Whether it is `name`, in no namespace.
    pub fn is(&self, name: &str) -> bool {
        self.namespace.is_none() && self.name == name
    }
}

/// The name that the model knows the tool by.
impl fmt::Display for ToolName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.namespace.iter().try_for_each(|namespace| write!(f, "{namespace}."))?;
        f.write_str(&self.name)
    }
}

impl Tool {
    pub(crate) fn parameters(&self) -> Value {
        match &self.syntax {
            Syntax::Json { schema: Some(schema), .. } => schema.clone(),
            Syntax::Json { schema: None, .. } => json!({"type": "object", "properties": {}}),
            Syntax::Text | Syntax::Regex(_) | Syntax::Lark(_) => {
                json!({"type": "object", "properties": {TEXT_ARGUMENT: {"type": "string"}}, "required": [TEXT_ARGUMENT]})
            }
        }
    }

    /// In the form that chat templates expect.
    pub(crate) fn definition(&self) -> Value {
        let own = self.description.as_deref().unwrap_or_default();
        let raw = |kind, grammar| {
            format!(
                "{own}\n\nWrite the input bare, in place of the arguments, and end your turn. Its {kind}:\n{grammar}"
            )
        };
        let description = match &self.syntax {
            Syntax::Json { .. } | Syntax::Text => own.to_owned(),
            Syntax::Regex(regex) => raw("regular expression", regex),
            Syntax::Lark(grammar) => raw("Lark grammar", grammar),
        };
        let mut function = json!({"name": self.name.to_string(), "description": description});
        function["parameters"] = self.parameters();
        Value::from_iter([("type", "function".into()), ("function", function)])
    }
}

impl ToolCall {
    /// Arguments that are no object, as a call that was cut off leaves them, are shown as text.
    pub(crate) fn arguments(&self) -> Map<String, Value> {
        let as_text = |text: &str| Map::from_iter([(TEXT_ARGUMENT.to_owned(), text.into())]);
        match &self.input {
            Input::Json(json) if json.trim().is_empty() => Map::new(),
            Input::Json(json) => serde_json::from_str(json).unwrap_or_else(|_| as_text(json)),
            Input::Text(text) => as_text(text),
        }
    }
}
