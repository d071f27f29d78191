//! What Chat Completions and Responses have in common.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use tallow_chat::{
    Citation, OutputFormat, Request, Syntax, TokenScore, TokenScores, Tool, ToolChoice, ToolName, WebSearch,
};

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "a function object")]
pub struct Function {
    pub name: String,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    /// Unless false, a call that doesn't fit `parameters` is an error.
    strict: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defer_loading: Option<bool>,
}

/// A tool that takes text.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "a custom tool object")]
pub struct Custom {
    pub name: String,
    description: Option<String>,
    format: Option<CustomFormat>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defer_loading: Option<bool>,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CustomFormat {
    Grammar(Grammar),
    #[serde(other)]
    Text,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "a grammar needs a `definition`, and `lark` or `regex` as its `syntax`")]
enum Grammar {
    Flat {
        syntax: Notation,
        definition: String,
    },
    /// As Chat has it.
    Nested {
        grammar: Box<Grammar>,
    },
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Notation {
    Lark,
    Regex,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict, .. }: Function) -> Self {
        let syntax = Syntax::Json { schema: parameters.map(Value::from), strict: strict != Some(false) };
        Self { name: name.into(), description, syntax }
    }
}

impl From<Custom> for Tool {
    fn from(Custom { name, description, format, .. }: Custom) -> Self {
        let syntax = if let Some(CustomFormat::Grammar(grammar)) = format { grammar.into() } else { Syntax::Text };
        Self { name: name.into(), description, syntax }
    }
}

impl From<Grammar> for Syntax {
    fn from(grammar: Grammar) -> Self {
        match grammar {
            Grammar::Flat { syntax: Notation::Lark, definition } => Self::Lark(definition),
            Grammar::Flat { syntax: Notation::Regex, definition } => Self::Regex(definition),
            Grammar::Nested { grammar } => (*grammar).into(),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected `auto`, `none`, `required` or an object that names a tool")]
#[schemars(rename = "OpenAiToolChoice")]
pub enum Choice {
    Mode(String),
    Selection(Selection),
}

/// Responses puts the details beside `type`, and Chat in a field named after it.
#[derive(Deserialize, JsonSchema)]
pub struct Selection {
    r#type: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    mode: Option<String>,
    tools: Option<Vec<Selection>>,
    #[serde(alias = "custom", alias = "allowed_tools")]
    function: Option<Box<Selection>>,
}

impl Selection {
    fn details(&self) -> &Self {
        self.function.as_deref().unwrap_or(self)
    }

    fn full_name(&self) -> Option<String> {
        Some(ToolName { namespace: self.namespace.clone(), name: self.name.clone()? }.to_string())
    }

    fn is_search(&self) -> bool {
        self.r#type.as_ref().is_some_and(|kind| kind.starts_with(WebSearch::NAME))
    }

    fn allowed_name(&self) -> Option<String> {
        if self.is_search() { Some(WebSearch::NAME.into()) } else { self.details().full_name() }
    }
}

impl Choice {
    pub fn forces_search(&self) -> bool {
        matches!(self, Self::Selection(selection) if selection.is_search())
    }

    pub fn apply(&self, request: &mut Request) {
        let mode = |mode: Option<&str>| match mode {
            Some("none") => ToolChoice::None,
            Some("required" | "any") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        };
        request.tool_choice = match self {
            Self::Mode(name) => mode(Some(name)),
            Self::Selection(selection) => match selection.details() {
                named if let Some(name) = named.full_name() => ToolChoice::Named(name),
                Selection { tools: Some(allowed), mode: name, .. } => {
                    request.allowed_tools = Some(allowed.iter().filter_map(Selection::allowed_name).collect());
                    mode(name.as_deref())
                }
                other => mode(other.r#type.as_deref()),
            },
        };
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
pub struct SchemaFormat {
    #[serde(default = "default_name", deserialize_with = "name_or_default")]
    name: String,
    description: Option<String>,
    schema: Map<String, Value>,
    /// Unless false, an answer that doesn't fit is an error.
    strict: Option<bool>,
}

fn default_name() -> String {
    "response".into()
}

fn name_or_default<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Option::deserialize(deserializer).map(|name| name.unwrap_or_else(default_name))
}

impl From<SchemaFormat> for OutputFormat {
    fn from(SchemaFormat { description, mut schema, strict, .. }: SchemaFormat) -> Self {
        if let Some(description) = description {
            schema.entry("description").or_insert(description.into());
        }
        Self::JsonSchema { schema: schema.into(), strict: strict != Some(false) }
    }
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct UrlCitation {
    url: String,
    title: String,
    /// In characters of the text.
    start_index: usize,
    end_index: usize,
}

impl UrlCitation {
    /// `offset` is where the cited stretch of text starts.
    pub fn new(Citation { source, span }: Citation, offset: usize) -> Self {
        Self { url: source.url, title: source.title, start_index: offset + span.start, end_index: offset + span.end }
    }
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Logprob {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Candidate {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Logprob {
    pub fn list(scores: Vec<TokenScores>) -> Vec<Self> {
        let candidate =
            |TokenScore { bytes, logprob }| Candidate { token: String::from_utf8_lossy(&bytes).into(), logprob, bytes };
        let one = |TokenScores { chosen, top }| Self {
            chosen: candidate(chosen),
            top_logprobs: top.into_iter().map(candidate).collect(),
        };
        scores.into_iter().map(one).collect()
    }
}
