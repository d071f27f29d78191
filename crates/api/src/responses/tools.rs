use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tallow_chat::{MAX_NAME_BYTES, Syntax, Tool, ToolName, WebSearch};

use crate::openai::{Custom, Function};

/// The model calls the client's search for deferred tools as a function of this name.
pub const TOOL_SEARCH: &str = "tool_search";

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a tool object")]
pub enum ResponsesTool {
    Function(Function),
    Custom(Custom),
    Namespace {
        name: String,
        description: Option<String>,
        tools: Vec<ResponsesTool>,
    },
    /// Only with `client` as its `execution`.
    ToolSearch {
        execution: Option<String>,
        description: Option<String>,
        parameters: Option<Map<String, Value>>,
    },
    #[serde(alias = "web_search_preview", alias = "web_search_2025_08_26", alias = "web_search_preview_2025_03_11")]
    WebSearch {
        filters: Option<SearchFilters>,
        /// If false, the tool is skipped.
        external_web_access: Option<bool>,
    },
    #[serde(other)]
    #[schemars(skip)]
    Hosted,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
pub struct SearchFilters {
    allowed_domains: Option<Vec<String>>,
    blocked_domains: Option<Vec<String>>,
}

impl ResponsesTool {
    pub fn web_search(&self) -> Option<WebSearch> {
        let Self::WebSearch { filters, external_web_access } = self else { return None };
        let SearchFilters { allowed_domains, blocked_domains } = filters.clone().unwrap_or_default();
        Some(WebSearch {
            is_offline: *external_web_access == Some(false),
            allowed_domains: allowed_domains.unwrap_or_default(),
            blocked_domains: blocked_domains.unwrap_or_default(),
            ..WebSearch::default()
        })
    }

    pub fn is_client_search(&self) -> bool {
        matches!(self, Self::ToolSearch { execution: Some(execution), .. } if execution == "client")
    }

    /// The tools that the model can call. A deferred one is left out if a search will bring it.
    pub fn flatten(self, has_search: bool) -> Vec<Tool> {
        match self {
            Self::Function(Function { defer_loading: Some(true), .. })
            | Self::Custom(Custom { defer_loading: Some(true), .. })
                if has_search =>
            {
                Vec::new()
            }
            Self::Function(function) => vec![function.into()],
            Self::Custom(custom) => vec![custom.into()],
            Self::Namespace { name, description, tools } => {
                // Each tool gets a copy. One that is cut is still too long, and is refused for that.
                let name = format!("{name:.MAX_NAME_BYTES$}");
                let within =
                    |tool: Tool| Tool { name: ToolName { namespace: Some(name.clone()), ..tool.name }, ..tool };
                let mut tools: Vec<_> =
                    tools.into_iter().flat_map(|tool| tool.flatten(has_search)).map(within).collect();
                // Templates know no namespaces, so the first tool speaks for this one.
                if let (Some(first), Some(about)) = (tools.first_mut(), description.filter(|about| !about.is_empty())) {
                    let own = first.description.as_deref().unwrap_or_default();
                    first.description = Some(format!("{own}\n\nAbout all `{name}` tools: {about}"));
                }
                tools
            }
            Self::ToolSearch { execution: Some(execution), description, parameters } if execution == "client" => {
                let syntax = Syntax::Json { schema: parameters.map(Value::from), strict: false };
                vec![Tool { name: TOOL_SEARCH.to_owned().into(), description, syntax }]
            }
            Self::ToolSearch { .. } | Self::WebSearch { .. } | Self::Hosted => Vec::new(),
        }
    }
}
