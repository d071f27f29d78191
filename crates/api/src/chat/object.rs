//! The completion object.

use schemars::JsonSchema;
use serde::Serialize;
use tallow_chat::{Input, ToolCall, Usage};

use crate::openai::{Logprob, UrlCitation};

/// A whole reply, or one chunk of a stream.
#[derive(Serialize, JsonSchema)]
pub struct ChatCompletion {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub model: String,
    pub choices: [ChatChoice; 1],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<ChatUsage>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChoice {
    pub index: usize,
    #[serde(flatten)]
    pub said: Said,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Said {
    Message(Utterance),
    Delta(Utterance),
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Utterance {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    pub content: Option<String>,
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ChatCall>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<ChatAnnotation>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct ChatAnnotation {
    pub r#type: &'static str,
    pub url_citation: UrlCitation,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatCall {
    /// In a stream alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    r#type: &'static str,
    #[serde(flatten)]
    called: Called,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Called {
    Function { name: String, arguments: String },
    Custom { name: String, input: String },
}

#[derive(Serialize, JsonSchema)]
pub struct Logprobs {
    pub content: Vec<Logprob>,
    pub refusal: (),
}

#[derive(Serialize, JsonSchema)]
pub struct ChatUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

impl ChatCall {
    pub fn new(ToolCall { id, name, input }: ToolCall, index: Option<usize>) -> Self {
        let (r#type, called) = match input {
            Input::Json(arguments) => ("function", Called::Function { name: name.name, arguments }),
            Input::Text(input) => ("custom", Called::Custom { name: name.name, input }),
        };
        Self { index, id, r#type, called }
    }
}

impl From<Usage> for ChatUsage {
    fn from(Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens, .. }: Usage) -> Self {
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        }
    }
}
