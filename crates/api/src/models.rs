//! The model list, with the fields that OpenAI's SDKs require and those that Anthropic's do.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tallow_ledger::{Money, Price};

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelInfo>,
    has_more: bool,
    first_id: Option<String>,
    last_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelInfo {
    id: String,
    object: &'static str,
    r#type: &'static str,
    display_name: String,
    created: i64,
    created_at: String,
    owned_by: &'static str,
    lifecycle: &'static str,
    context_length: usize,
    max_input_tokens: usize,
    capabilities: AllCapabilities,
    /// Null if its tokens are free.
    pub price: Option<Price>,
    /// For each web search. Null if they are free.
    pub search_price: Option<Money>,
    /// `per_token`, or `per_call` if a request uses one of the plan's daily calls.
    pub metering: &'static str,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Capabilities {
    pub json_schema: bool,
    pub response_format: bool,
    pub tools: bool,
    pub reasoning: bool,
    pub vision: bool,
    pub web_search: bool,
}

#[derive(Serialize, JsonSchema)]
struct AllCapabilities {
    #[serde(flatten)]
    own: Capabilities,
    /// The same facts, under Anthropic's names.
    #[serde(flatten)]
    anthropic: Map<String, Value>,
}

impl ModelInfo {
    /// `created` is in seconds since 1970.
    pub fn new(id: &str, created: i64, context_length: usize, capabilities: Capabilities) -> Self {
        Self {
            id: id.into(),
            object: "model",
            r#type: "model",
            display_name: id.into(),
            created,
            created_at: jiff::Timestamp::from_second(created).unwrap_or_default().to_string(),
            owned_by: "tallow",
            lifecycle: "active",
            context_length,
            max_input_tokens: context_length - 1,
            capabilities: AllCapabilities { own: capabilities, anthropic: capabilities.for_anthropic() },
            price: None,
            search_price: None,
            metering: "per_token",
        }
    }
}

impl Capabilities {
    fn for_anthropic(self) -> Map<String, Value> {
        let flag = |supported| json!({"supported": supported});
        let (no, thinks, searches) = (flag(false), flag(self.reasoning), flag(self.web_search));
        let types = json!({"adaptive": thinks, "between_tools": thinks, "enabled": thinks, "disabled": flag(true)});
        let effort =
            json!({"supported": self.reasoning, "low": thinks, "medium": thinks, "high": thinks, "max": thinks});
        let some = [
            ("effort", effort),
            ("image_input", flag(self.vision)),
            ("pdf_input", flag(true)),
            ("server_tools", json!({"supported": self.web_search, "code_execution": no, "web_search": searches})),
            ("structured_outputs", flag(self.json_schema)),
            ("thinking", json!({"supported": self.reasoning, "types": types})),
        ];
        let never = ["async_tools", "batch", "citations", "code_execution", "context_management"];
        some.into_iter().chain(never.map(|name| (name, no.clone()))).map(|(name, value)| (name.into(), value)).collect()
    }
}

impl FromIterator<ModelInfo> for ModelList {
    fn from_iter<I: IntoIterator<Item = ModelInfo>>(models: I) -> Self {
        let data: Vec<_> = models.into_iter().collect();
        let id = |model: &ModelInfo| model.id.clone();
        Self { object: "list", has_more: false, first_id: data.first().map(id), last_id: data.last().map(id), data }
    }
}
