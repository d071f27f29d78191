//! The blocks that a client's messages are made of.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::search::SearchOutcome;
use crate::shapes::TextOrList;

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a content block object")]
pub enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        input: Option<Value>,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOrList<Block>>,
        is_error: Option<bool>,
    },
    ToolReference {
        tool_name: String,
    },
    SearchResult {
        title: String,
        source: String,
        content: TextOrList<Block>,
    },
    Image {
        source: BlockSource,
    },
    Document {
        source: BlockSource,
        title: Option<String>,
        context: Option<String>,
    },
    ServerToolUse {
        id: String,
        input: Option<Value>,
    },
    WebSearchToolResult {
        tool_use_id: String,
        content: SearchOutcome,
    },
    #[schemars(skip)]
    ContainerUpload,
    /// Redacted thinking, and the traces of other hosted tools.
    #[serde(other)]
    #[schemars(skip)]
    Opaque,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a source object")]
pub enum BlockSource {
    Base64 {
        /// Only its `charset` matters: the bytes tell what they are.
        media_type: Option<String>,
        data: String,
    },
    /// For images.
    Url {
        url: String,
    },
    Text {
        data: String,
    },
    Content {
        content: TextOrList<Block>,
    },
    #[serde(other)]
    #[schemars(skip)]
    Stored,
}
