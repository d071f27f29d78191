use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tallow_chat::{
    Effort, Error, Memory, Message, OutputFormat, Request, Result, Syntax, ToolChoice, WebSearch, new_id,
};

use super::input::{Item, conversation};
use super::object::{Echo, Response};
use super::reply::{Extras, ResponsesWriter};
use super::tools::ResponsesTool;
use crate::Format;
use crate::common::positive;
use crate::openai::{Choice, SchemaFormat};
use crate::shapes::{Object, TextOrList};

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    /// Required, unless there is a `previous_response_id`.
    input: Option<TextOrList<Item>>,
    /// For this request alone: `previous_response_id` doesn't carry them over.
    instructions: Option<String>,
    previous_response_id: Option<String>,
    /// Unless false, the conversation is kept in memory for `previous_response_id`.
    store: Option<bool>,
    include: Option<Vec<String>>,
    tools: Option<Vec<ResponsesTool>>,
    tool_choice: Option<Choice>,
    /// The most web searches.
    max_tool_calls: Option<i64>,
    reasoning: Option<Object<ReasoningConfig>>,
    text: Option<Object<TextConfig>>,
    metadata: Option<Map<String, Value>>,
    #[schemars(skip)]
    conversation: Option<IgnoredAny>,
    #[schemars(skip)]
    prompt: Option<IgnoredAny>,
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct ReasoningConfig {
    pub effort: Option<String>,
    /// Any value makes the reasoning its own summary too.
    summary: Option<String>,
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
pub struct TextConfig {
    format: Option<Object<TextFormat>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum TextFormat {
    Text,
    JsonObject,
    JsonSchema(SchemaFormat),
}

#[derive(Serialize, JsonSchema)]
pub struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

impl Format for ResponsesRequest {
    const NAME: &str = "OpenAI Responses";
    const PATH: &str = "/v1/responses";
    const COUNT_PATH: &str = "/v1/responses/input_tokens";

    type Writer = ResponsesWriter;
    type Count = InputTokens;

    fn missing_field(&self) -> Option<&str> {
        (self.input.is_none() && self.previous_response_id.is_none()).then_some("input")
    }

    fn output_format(&self) -> OutputFormat {
        match self.text.as_ref().and_then(|Object(text)| text.format.as_ref()) {
            None | Some(Object(TextFormat::Text)) => OutputFormat::Text,
            Some(Object(TextFormat::JsonObject)) => OutputFormat::JsonObject,
            Some(Object(TextFormat::JsonSchema(schema))) => schema.clone().into(),
        }
    }

    fn translate(self, request: &mut Request, model: &str) -> Result<ResponsesWriter> {
        if self.conversation.or(self.prompt).is_some() {
            return Err(Error::invalid(
                "this server keeps no `conversation` or `prompt`: send their contents, or use previous_response_id",
            ));
        }
        let items = self.input.map(|input| input.into_list(Item::user)).unwrap_or_default();
        let (mut tools, later_effort) = (self.tools.unwrap_or_default(), items.iter().rev().find_map(Item::effort));
        let has_search = tools.iter().chain(items.iter().flat_map(Item::tools)).any(ResponsesTool::is_client_search);
        let (id, store) = (new_id("resp_"), self.store != Some(false));
        let instructions =
            self.instructions.clone().filter(|_| !items.is_empty() || self.previous_response_id.is_some());
        request.memory = Memory {
            instructions: instructions.iter().len(),
            recall: self.previous_response_id.clone(),
            keep_as: store.then(|| id.clone()),
        };
        request.messages =
            instructions.map(Message::System).into_iter().chain(conversation(items, has_search)?).collect();
        request.tools = tools.iter().flat_map(|tool| tool.clone().flatten(has_search)).collect();
        self.tool_choice.iter().for_each(|choice| choice.apply(request));
        let is_forced = self.tool_choice.as_ref().is_some_and(Choice::forces_search);
        let search = tools.iter().find_map(ResponsesTool::web_search).or(is_forced.then(WebSearch::default));
        let max_uses = positive("max_tool_calls", self.max_tool_calls.filter(|_| search.is_some()))?;
        request.web_search = search.map(|search| WebSearch { is_forced, max_uses, ..search });
        tools.retain(|tool| !matches!(tool, ResponsesTool::WebSearch { .. } | ResponsesTool::Hosted));

        let format = self.text.and_then(|Object(text)| text.format).map_or(TextFormat::Text, |Object(format)| format);
        let reasoning = self.reasoning.map(|Object(reasoning)| reasoning).unwrap_or_default();
        let effort = later_effort.or(reasoning.effort);
        request.effort = effort.as_deref().and_then(Effort::named);
        let includes = |name: &str| self.include.iter().flatten().any(|included| included == name);
        request.logprobs = request.logprobs.or(includes("message.output_text.logprobs").then_some(0));

        let echo = Echo {
            instructions: self.instructions,
            previous_response_id: self.previous_response_id,
            store,
            tools,
            tool_choice: match &request.tool_choice {
                ToolChoice::Auto => "auto".into(),
                ToolChoice::None => "none".into(),
                ToolChoice::Required => "required".into(),
                ToolChoice::Named(name) => {
                    let tool = request.all_tools().find(|tool| tool.name.to_string() == *name);
                    let is_custom = tool.is_some_and(|tool| !matches!(tool.syntax, Syntax::Json { .. }));
                    json!({"type": if is_custom { "custom" } else { "function" }, "name": name})
                }
            },
            parallel_tool_calls: !request.single_call,
            reasoning: json!({"effort": request.effort.and(effort), "summary": reasoning.summary.as_ref().map(|_| "auto")}),
            text: TextConfig { format: Some(Object(format)) },
            max_output_tokens: request.max_tokens,
            max_tool_calls: self.max_tool_calls,
            temperature: request.sampling.temperature,
            top_p: request.sampling.top_p,
            presence_penalty: request.sampling.presence_penalty.unwrap_or_default(),
            frequency_penalty: request.sampling.frequency_penalty.unwrap_or_default(),
            top_logprobs: request.logprobs.unwrap_or_default(),
            metadata: self.metadata.unwrap_or_default(),
        };
        let extras =
            Extras { summary: reasoning.summary.is_some(), seal: includes("reasoning.encrypted_content"), has_search };
        Ok(ResponsesWriter::new(Response::new(id, model, echo), extras))
    }

    fn count(prompt: Vec<u32>, _: bool) -> InputTokens {
        InputTokens { object: "response.input_tokens", input_tokens: prompt.len() }
    }
}
