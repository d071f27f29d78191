use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tallow_chat::{Effort, Error, Input, Message, OutputFormat, Request, Result, Tool, ToolCall, Turn, WebSearch};

use super::reply::ChatWriter;
use crate::Format;
use crate::openai::{Choice, Custom, Function, Role, SchemaFormat};
use crate::parts::{Piece, content, only_text};
use crate::shapes::{Object, TextOrList};

#[derive(Deserialize, JsonSchema)]
pub struct ChatRequest {
    messages: Vec<Object<ChatMessage>>,
    reasoning_effort: Option<String>,
    tools: Option<Vec<Object<ChatTool>>>,
    tool_choice: Option<Choice>,
    response_format: Option<Object<ResponseFormat>>,
    web_search: Option<bool>,
    web_search_options: Option<Map<String, Value>>,
    #[schemars(skip)]
    functions: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize, JsonSchema)]
struct ChatMessage {
    role: Role,
    content: Option<TextOrList<ChatPart>>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<Object<PastCall>>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a content part object")]
enum ChatPart {
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    ImageUrl {
        image_url: ImageUrl,
    },
    File {
        file: ChatFile,
    },
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// A data URL, or one to fetch.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected an object with a `url`")]
enum ImageUrl {
    Object { url: String },
    Bare(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `file_data`")]
struct ChatFile {
    filename: Option<String>,
    /// A data URL, or base64.
    file_data: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct PastCall {
    id: Option<String>,
    #[serde(alias = "custom")]
    function: Invocation,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `name`")]
struct Invocation {
    name: String,
    /// JSON text, or the object itself.
    arguments: Option<Value>,
    input: Option<String>,
}

/// A tool of another type is skipped.
#[derive(Deserialize, JsonSchema)]
struct ChatTool {
    function: Option<Function>,
    custom: Option<Custom>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: SchemaFormat },
}

#[derive(Serialize, JsonSchema)]
pub struct Tokens {
    count: usize,
    /// Absent for a profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<Vec<u32>>,
}

impl Format for ChatRequest {
    const NAME: &str = "OpenAI Chat Completions";
    const PATH: &str = "/v1/chat/completions";
    const COUNT_PATH: &str = "/v1/tokenize";

    type Writer = ChatWriter;
    type Count = Tokens;

    fn output_format(&self) -> OutputFormat {
        match self.response_format.as_ref().map(|Object(format)| format) {
            None | Some(ResponseFormat::Text) => OutputFormat::Text,
            Some(ResponseFormat::JsonObject) => OutputFormat::JsonObject,
            Some(ResponseFormat::JsonSchema { json_schema }) => json_schema.clone().into(),
        }
    }

    fn translate(self, request: &mut Request, model: &str) -> Result<ChatWriter> {
        if self.functions.is_some_and(|functions| !functions.is_empty()) {
            return Err(Error::invalid("`functions` is deprecated, and not supported here: send them as `tools`"));
        }
        let tool = |Object(ChatTool { function, custom })| function.map(Tool::from).or(custom.map(Tool::from));
        request.messages = self.messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
        request.tools = self.tools.into_iter().flatten().filter_map(tool).collect();
        request.effort = self.reasoning_effort.as_deref().and_then(Effort::named);
        self.tool_choice.inspect(|choice| choice.apply(request));
        request.web_search = self.web_search.unwrap_or(self.web_search_options.is_some()).then(WebSearch::default);
        Ok(ChatWriter::new(model, request.logprobs.is_some()))
    }

    fn count(tokens: Vec<u32>, is_private: bool) -> Tokens {
        Tokens { count: tokens.len(), tokens: (!is_private).then_some(tokens) }
    }
}

impl From<ChatPart> for Piece {
    fn from(part: ChatPart) -> Self {
        match part {
            ChatPart::Text { text } | ChatPart::Refusal { refusal: text } => Self::Text(text),
            ChatPart::ImageUrl { image_url: ImageUrl::Object { url } | ImageUrl::Bare(url) } => Self::image(url),
            ChatPart::File { file } => Self::file(file.filename, file.file_data),
            ChatPart::Unknown => Self::UNKNOWN,
        }
    }
}

fn message((index, Object(message)): (usize, Object<ChatMessage>)) -> Result<Message> {
    let content = content(message.content, format_args!("messages[{index}].content"))?;
    Ok(match message.role {
        Role::System | Role::Developer => Message::System(only_text(content)?),
        Role::User => Message::User(content),
        Role::Tool => Message::tool_result(message.tool_call_id.unwrap_or_default(), content),
        Role::Assistant => Message::Assistant(Turn {
            reasoning: message.reasoning_content.or(message.reasoning).unwrap_or_default(),
            text: only_text(content)?,
            calls: message.tool_calls.into_iter().flatten().map(past_call).collect(),
        }),
    })
}

fn past_call(Object(PastCall { id, function }): Object<PastCall>) -> ToolCall {
    let input = match (function.input, function.arguments) {
        (Some(text), _) => Input::Text(text),
        (None, Some(Value::String(json))) => Input::Json(json),
        (None, object) => Input::Json(object.map(|object| object.to_string()).unwrap_or_default()),
    };
    ToolCall { id: id.unwrap_or_default(), name: function.name.into(), input }
}
