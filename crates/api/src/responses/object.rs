//! The response object.

use std::mem::take;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use tallow_chat::Usage;

use super::request::TextConfig;
use super::search::SearchCall;
use super::tools::ResponsesTool;
use crate::openai::{Logprob, UrlCitation};
use crate::unix_time;

#[derive(Serialize, JsonSchema)]
pub struct Response {
    pub id: String,
    object: &'static str,
    created_at: u64,
    pub completed_at: Option<u64>,
    model: String,
    pub status: Status,
    pub incomplete_details: Option<Value>,
    pub error: Option<Value>,
    pub output: Vec<OutputItem>,
    pub usage: Option<ResponsesUsage>,
    #[serde(flatten)]
    echo: Echo,
    truncation: &'static str,
    background: bool,
    service_tier: &'static str,
    safety_identifier: (),
    prompt_cache_key: (),
}

/// What a response repeats of its request.
#[derive(Serialize, JsonSchema)]
pub struct Echo {
    pub instructions: Option<String>,
    pub previous_response_id: Option<String>,
    pub store: bool,
    pub tools: Vec<ResponsesTool>,
    pub tool_choice: Value,
    pub parallel_tool_calls: bool,
    pub reasoning: Value,
    pub text: TextConfig,
    pub max_output_tokens: Option<usize>,
    pub max_tool_calls: Option<i64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub top_logprobs: i64,
    pub metadata: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, JsonSchema)]
pub struct OutputItem {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub content: Content,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Content {
    Reasoning {
        content: Vec<OutputPart>,
        summary: Vec<OutputPart>,
        encrypted_content: Option<String>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        callee: Callee,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        callee: Callee,
        input: String,
    },
    ToolSearchCall {
        call_id: String,
        execution: &'static str,
        arguments: Value,
    },
    WebSearchCall(SearchCall),
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Callee {
    pub call_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Serialize, JsonSchema)]
pub struct OutputPart {
    /// `output_text`, `reasoning_text` or `summary_text`.
    pub r#type: &'static str,
    pub text: String,
    #[serde(flatten)]
    pub notes: Option<Notes>,
}

/// On `output_text` alone.
#[derive(Default, Serialize, JsonSchema)]
pub struct Notes {
    pub annotations: Vec<Annotation>,
    pub logprobs: Vec<Logprob>,
}

#[derive(Serialize, JsonSchema)]
pub struct Annotation {
    pub r#type: &'static str,
    #[serde(flatten)]
    pub citation: UrlCitation,
}

#[derive(Serialize, JsonSchema)]
pub struct ResponsesUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl Response {
    pub fn new(id: String, model: &str, echo: Echo) -> Self {
        Self {
            id,
            object: "response",
            created_at: unix_time(),
            completed_at: None,
            model: model.to_owned(),
            status: Status::InProgress,
            incomplete_details: None,
            error: None,
            output: Vec::new(),
            usage: None,
            echo,
            truncation: "disabled",
            background: false,
            service_tier: "default",
            safety_identifier: (),
            prompt_cache_key: (),
        }
    }

    /// Lends it without the parts of its request that may be large.
    pub fn briefly(&mut self, show: impl FnOnce(&Self)) {
        let Echo { instructions, tools, text, metadata, .. } = &mut self.echo;
        let bulk = (take(instructions), take(tools), take(text), take(metadata));
        show(self);
        (self.echo.instructions, self.echo.tools, self.echo.text, self.echo.metadata) = bulk;
    }
}

impl From<Usage> for ResponsesUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
        }
    }
}
