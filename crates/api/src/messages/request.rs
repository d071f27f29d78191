use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tallow_chat::{Effort, Message, OutputFormat, Request, Result, Syntax, Tool, ToolChoice, Turn, WebSearch};

use super::block::Block;
use super::content::{History, InputMessage};
use super::reply::MessagesWriter;
use crate::Format;
use crate::common::positive;
use crate::shapes::{Object, TextOrList};

#[derive(Deserialize, JsonSchema)]
pub struct MessagesRequest {
    /// If the last is the assistant's, it is continued.
    messages: Vec<Object<InputMessage>>,
    system: Option<TextOrList<Block>>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<Object<MessagesTool>>>,
    tool_choice: Option<Object<MessagesToolChoice>>,
    thinking: Option<Object<Thinking>>,
    output_config: Option<Object<OutputConfig>>,
}

/// A tool with a `type` other than `custom` is one of Anthropic's own. All but web search are skipped.
#[derive(Deserialize, JsonSchema)]
struct MessagesTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
    /// The model learns of the tool only where a `tool_reference` names it.
    defer_loading: Option<bool>,
    /// For web search, as are the domains.
    max_uses: Option<i64>,
    allowed_domains: Option<Vec<String>>,
    blocked_domains: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
struct MessagesToolChoice {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Thinking {
    r#type: String,
    budget_tokens: Option<i64>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Object<MessagesFormat>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum MessagesFormat {
    Text,
    JsonObject,
    JsonSchema { schema: Map<String, Value>, strict: Option<bool> },
}

#[derive(Serialize, JsonSchema)]
pub struct MessagesCount {
    input_tokens: usize,
}

impl Format for MessagesRequest {
    const NAME: &str = "Anthropic Messages";
    const PATH: &str = "/v1/messages";
    const COUNT_PATH: &str = "/v1/messages/count_tokens";
    const LEAST_MAX_TOKENS: usize = 0;

    type Writer = MessagesWriter;
    type Count = MessagesCount;

    fn output_format(&self) -> OutputFormat {
        match self.output_config.as_ref().and_then(|Object(config)| config.format.as_ref()) {
            None | Some(Object(MessagesFormat::Text)) => OutputFormat::Text,
            Some(Object(MessagesFormat::JsonObject)) => OutputFormat::JsonObject,
            Some(Object(MessagesFormat::JsonSchema { schema, strict })) => {
                OutputFormat::JsonSchema { schema: schema.clone().into(), strict: *strict != Some(false) }
            }
        }
    }

    fn translate(self, request: &mut Request, model: &str) -> Result<MessagesWriter> {
        let (own, hosted): (Vec<_>, Vec<_>) = (self.tools.into_iter().flatten().map(|Object(tool)| tool))
            .partition(|tool| tool.r#type.as_deref().is_none_or(|kind| kind == "custom"));
        let hosted =
            |prefix| hosted.iter().find(|tool| tool.r#type.as_deref().is_some_and(|kind| kind.starts_with(prefix)));
        let choice = self.tool_choice.map(|Object(choice)| choice);
        let forced = choice.as_ref().filter(|choice| choice.r#type == "tool").and_then(|choice| choice.name.clone());
        // Nothing would ever load the tools that wait for a search that we don't run.
        let waits = |tool: &MessagesTool| {
            tool.defer_loading == Some(true) && hosted("tool_search").is_none() && tool.name != forced
        };
        let (deferred, offered): (Vec<_>, Vec<_>) = own.into_iter().partition(waits);
        request.tools = offered.into_iter().map(Tool::from).collect();

        let mut history = History::new(deferred.into_iter().map(Tool::from));
        if !self.messages.is_empty() {
            history.read(self.system, self.messages)?;
        }
        request.messages = history.messages;
        if request.messages.last() == Some(&Message::Assistant(Turn::default())) {
            request.messages.pop();
        }
        request.continues_turn =
            matches!(request.messages.last(), Some(Message::Assistant(turn)) if turn.calls.is_empty());
        request.stop.extend(self.stop_sequences.into_iter().flatten());

        request.single_call |= choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true));
        request.tool_choice = match choice.as_ref().map(|choice| choice.r#type.as_str()) {
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(forced.clone().unwrap_or_default()),
            _ => ToolChoice::Auto,
        };
        if let Some(search) = hosted("web_search") {
            request.web_search = Some(WebSearch {
                is_forced: forced.is_some() && forced == search.name,
                is_offline: false,
                max_uses: positive("max_uses", search.max_uses)?,
                allowed_domains: search.allowed_domains.clone().unwrap_or_default(),
                blocked_domains: search.blocked_domains.clone().unwrap_or_default(),
            });
        }

        let config = self.output_config.map(|Object(config)| config).unwrap_or_default();
        let (level, thinking) =
            (config.effort.as_deref().and_then(Effort::named), self.thinking.map(|Object(thinking)| thinking));
        request.effort = match &thinking {
            Some(thinking) if thinking.r#type == "disabled" => Some(Effort::None),
            Some(_) => level.or(Some(Effort::Auto)),
            None => level,
        };
        request.thinking_tokens =
            positive("thinking.budget_tokens", thinking.and_then(|thinking| thinking.budget_tokens))?;
        // A reply has no place for them.
        request.logprobs = None;
        // A limit of zero only warms the cache. The step that reads a prompt's end also samples, so one token is made.
        let is_mute = request.max_tokens == Some(0);
        request.max_tokens = request.max_tokens.map(|limit| limit.max(1));
        Ok(MessagesWriter::new(model, is_mute))
    }

    fn count(prompt: Vec<u32>, _: bool) -> MessagesCount {
        MessagesCount { input_tokens: prompt.len() }
    }
}

impl From<MessagesTool> for Tool {
    fn from(tool: MessagesTool) -> Self {
        let syntax = Syntax::Json { schema: tool.input_schema.map(Value::from), strict: tool.strict != Some(false) };
        Self { name: tool.name.unwrap_or_default().into(), description: tool.description, syntax }
    }
}
