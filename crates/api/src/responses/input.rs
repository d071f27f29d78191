//! From input items to a conversation.

use schemars::JsonSchema;
use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tallow_chat::{Content, Error, Input, Message, Result, Tool, ToolCall, ToolName, Turn};

use super::request::ReasoningConfig;
use super::search::SearchCall;
use super::tools::{ResponsesTool, TOOL_SEARCH};
use crate::openai::Role;
use crate::parts::{self, Piece, only_text};
use crate::seal::unseal;
use crate::shapes::TextOrList;

/// An item without a `type` is a message.
#[derive(JsonSchema)]
#[schemars(transparent)]
pub struct Item(InputItem);

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputItem {
    Message {
        role: Role,
        content: Option<TextOrList<InputPart>>,
    },
    Reasoning {
        content: Option<TextOrList<InputPart>>,
        summary: Option<TextOrList<InputPart>>,
        encrypted_content: Option<String>,
    },
    FunctionCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        arguments: Option<String>,
    },
    CustomToolCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        input: String,
    },
    ToolSearchCall {
        call_id: Option<String>,
        arguments: Value,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: Option<String>,
        output: Option<TextOrList<InputPart>>,
    },
    ToolSearchOutput {
        call_id: Option<String>,
        tools: Vec<ResponsesTool>,
    },
    AdditionalTools {
        tools: Vec<ResponsesTool>,
    },
    WebSearchCall(SearchCall),
    /// Only of the reasoning's effort.
    ConfigurationUpdate {
        reasoning: Option<ReasoningConfig>,
        #[schemars(skip)]
        text: Option<IgnoredAny>,
        #[schemars(skip)]
        tools: Option<IgnoredAny>,
    },
    #[schemars(skip)]
    ItemReference,
    /// The traces of other hosted tools.
    #[serde(other)]
    #[schemars(skip)]
    Opaque,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a content part object")]
enum InputPart {
    #[serde(alias = "output_text", alias = "reasoning_text", alias = "summary_text", alias = "text")]
    InputText {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    InputImage {
        /// A data URL, or one to fetch.
        image_url: Option<String>,
    },
    InputFile {
        filename: Option<String>,
        /// A data URL, or base64.
        file_data: Option<String>,
    },
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Map::deserialize(deserializer)?;
        if fields.get("type").is_none_or(Value::is_null) {
            let is_reference = fields.contains_key("id") && !fields.contains_key("role");
            fields.insert("type".into(), if is_reference { "item_reference" } else { "message" }.into());
        }
        InputItem::deserialize(Value::from(fields)).map(Self).map_err(D::Error::custom)
    }
}

impl Item {
    pub fn user(text: String) -> Self {
        Self(InputItem::Message { role: Role::User, content: Some(TextOrList::Text(text)) })
    }

    pub fn effort(&self) -> Option<String> {
        if let InputItem::ConfigurationUpdate { reasoning, .. } = &self.0 {
            reasoning.as_ref()?.effort.clone()
        } else {
            None
        }
    }

    pub fn tools(&self) -> &[ResponsesTool] {
        if let InputItem::AdditionalTools { tools } = &self.0 { tools } else { &[] }
    }
}

impl From<InputPart> for Piece {
    fn from(part: InputPart) -> Self {
        match part {
            InputPart::InputText { text } | InputPart::Refusal { refusal: text } => Self::Text(text),
            InputPart::InputImage { image_url } => image_url.map_or(Self::NOT_INLINE, Self::image),
            InputPart::InputFile { filename, file_data } => Self::file(filename, file_data),
            InputPart::Unknown => Self::UNKNOWN,
        }
    }
}

pub fn conversation(items: Vec<Item>, has_search: bool) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for (index, Item(item)) in items.into_iter().enumerate() {
        let read = |content, field| parts::content(content, format_args!("input[{index}].{field}"));
        let text = |content, field| only_text(read(content, field)?);
        let flatten = |tools: Vec<ResponsesTool>, has_search| -> Vec<Tool> {
            tools.into_iter().flat_map(|tool| tool.flatten(has_search)).collect()
        };
        let call = |id, namespace, name, input| {
            Message::Assistant(Turn {
                calls: vec![ToolCall { id, name: ToolName { namespace, name }, input }],
                ..Turn::default()
            })
        };
        let message = match item {
            InputItem::Message { role, content } => match role {
                Role::System | Role::Developer => Message::System(text(content, "content")?),
                Role::User | Role::Tool => Message::User(read(content, "content")?),
                Role::Assistant => Message::Assistant(Turn { text: text(content, "content")?, ..Turn::default() }),
            },
            InputItem::Reasoning { content, summary, encrypted_content } => {
                let sealed = encrypted_content.as_deref().and_then(unseal).unwrap_or_default();
                let forms = [text(content, "content")?, sealed, text(summary, "summary")?];
                let reasoning = forms.into_iter().find(|form| !form.is_empty()).unwrap_or_default();
                Message::Assistant(Turn { reasoning, ..Turn::default() })
            }
            InputItem::FunctionCall { call_id, namespace, name, arguments } => {
                call(call_id, namespace, name, Input::Json(arguments.unwrap_or_default()))
            }
            InputItem::CustomToolCall { call_id, namespace, name, input } => {
                call(call_id, namespace, name, Input::Text(input))
            }
            InputItem::ToolSearchCall { call_id, arguments } => {
                call(call_id.unwrap_or_default(), None, TOOL_SEARCH.into(), Input::Json(arguments.to_string()))
            }
            InputItem::FunctionCallOutput { call_id, output } => {
                Message::tool_result(call_id.unwrap_or_default(), read(output, "output")?)
            }
            InputItem::ToolSearchOutput { call_id, tools } => Message::ToolResult {
                call_id: call_id.unwrap_or_default(),
                content: Content::default(),
                found_tools: flatten(tools, false),
            },
            InputItem::AdditionalTools { tools } => Message::Tools(flatten(tools, has_search)),
            InputItem::ItemReference => {
                return Err(Error::invalid(format!(
                    "input[{index}] is an item_reference: send the item, or previous_response_id"
                )));
            }
            InputItem::WebSearchCall(call) => {
                let search = call.into_search(format!("input[{index}]"));
                messages.extend(search.into_iter().flat_map(|search| search.after(Turn::default())));
                continue;
            }
            InputItem::ConfigurationUpdate { text: None, tools: None, .. } | InputItem::Opaque => continue,
            InputItem::ConfigurationUpdate { .. } => {
                return Err(Error::invalid(format!(
                    "input[{index}] updates `text` or `tools`: set those in the request"
                )));
            }
        };
        messages.push(message);
    }
    Ok(messages)
}
