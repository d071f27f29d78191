//! The message object.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tallow_chat::Usage;

use super::search::{SearchOutcome, WebCitation};

#[derive(Serialize, JsonSchema)]
pub struct MessagesReply {
    pub id: String,
    pub r#type: &'static str,
    pub role: &'static str,
    pub model: String,
    pub content: Vec<OutputBlock>,
    pub stop_reason: Option<&'static str>,
    pub stop_sequence: Option<String>,
    pub usage: MessagesUsage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputBlock {
    Thinking {
        thinking: String,
        signature: &'static str,
    },
    Text {
        text: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        citations: Vec<WebCitation>,
    },
    ToolUse {
        id: String,
        name: String,
        /// As the model wrote it, so that no number is rounded.
        #[schemars(with = "Map<String, Value>")]
        input: Option<Box<RawValue>>,
    },
    ServerToolUse {
        id: String,
        name: &'static str,
        input: Value,
    },
    WebSearchToolResult {
        tool_use_id: String,
        content: SearchOutcome,
    },
}

#[derive(Serialize, JsonSchema)]
pub struct MessagesUsage {
    /// Without those read from the cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    server_tool_use: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
struct ThinkingDetails {
    thinking_tokens: usize,
}

impl From<Usage> for MessagesUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            output_tokens_details: ThinkingDetails { thinking_tokens: usage.reasoning_tokens },
            server_tool_use: (usage.searches > 0)
                .then(|| json!({"web_search_requests": usage.searches, "web_fetch_requests": 0})),
        }
    }
}
