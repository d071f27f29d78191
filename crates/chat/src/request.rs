//! What a client asks for, whichever format it used.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::{Attachment, Message, Part, Tool, ToolChoice, WebSearch};

/// What an explicit thinking budget must leave for the answer, if a quarter of the limit is more.
const ANSWER_TOKENS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub messages: Vec<Message>,
    /// The last message is the assistant's, and is to be continued.
    pub continues_turn: bool,
    pub tools: Vec<Tool>,
    pub web_search: Option<WebSearch>,
    pub tool_choice: ToolChoice,
    /// Narrows the tools that may be called, by name or namespace. The prompt keeps the others, and so stays cached.
    pub allowed_tools: Option<HashSet<String>>,
    /// Allows no more than one call in the turn.
    pub single_call: bool,
    pub format: OutputFormat,
    /// Reads every schema leniently and still checks against it, whatever its `strict`.
    pub forgives_schemas: bool,
    /// `None` leaves it to the model.
    pub effort: Option<Effort>,
    pub thinking_tokens: Option<usize>,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Asks for each token's log probability, with this many alternatives.
    pub logprobs: Option<i64>,
    /// Extra variables for the chat template.
    pub template_arguments: Map<String, Value>,
    pub memory: Memory,
}

/// A request's ties to conversations that the server keeps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// How many of the first messages are instructions for this request alone.
    pub instructions: usize,
    /// The conversation that comes between those and the other messages.
    pub recall: Option<String>,
    /// The id to keep the conversation under, with its answer.
    pub keep_as: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum OutputFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema {
        schema: Value,
        strict: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    None,
    /// Thinking is on, at the model's own level.
    Auto,
    Low,
    Medium,
    High,
    Max,
}

/// What is absent comes from the model's defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    /// Zero and -1 keep every token.
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub seed: Option<u64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: Vec<(u32, f64)>,
}

impl Effort {
    /// A name that we don't know leaves the effort unset.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "none" | "minimal" => Some(Self::None),
            "low" => Some(Self::Low),
            "medium" => Some(Self::Medium),
            "high" => Some(Self::High),
            "xhigh" | "max" => Some(Self::Max),
            _ => None,
        }
    }
}

impl Request {
    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        let parts = self.messages.iter().flat_map(Message::parts);
        parts.filter_map(|part| if let Part::Attachment(attachment) = part { Some(attachment) } else { None })
    }

    /// With those that were added in the course of the conversation.
    pub fn all_tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().chain(self.messages.iter().flat_map(Message::tools))
    }

    pub(crate) fn may_call(&self, Tool { name, .. }: &Tool) -> bool {
        let names = [&name.name, &name.to_string()];
        match &self.tool_choice {
            _ if name.is(WebSearch::NAME) && self.web_search.as_ref().is_some_and(|web| web.max_uses == Some(0)) => {
                false
            }
            ToolChoice::None => false,
            ToolChoice::Named(chosen) => names.contains(&chosen),
            ToolChoice::Auto | ToolChoice::Required => (self.allowed_tools.as_ref())
                .is_none_or(|allowed| name.namespace.iter().chain(names).any(|name| allowed.contains(name))),
        }
    }

    /// There are tools, and none may be called.
    pub(crate) fn bars_calls(&self) -> bool {
        self.all_tools().next().is_some() && !self.all_tools().any(|tool| self.may_call(tool))
    }

    pub(crate) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether a grammar holds from the first token, and not just from a call's opening marker.
    pub(crate) fn is_bound(&self) -> bool {
        self.format != OutputFormat::Text || self.must_call()
    }

    /// A turn whose first token is already decided has no place for reasoning.
    pub(crate) fn effort_in_force(&self) -> Option<Effort> {
        if self.is_bound() || self.continues_turn { Some(Effort::None) } else { self.effort }
    }

    /// How many of the `limit` tokens of a turn may go to reasoning.
    pub(crate) fn thinking_budget(&self, limit: usize) -> usize {
        match (self.effort_in_force(), self.thinking_tokens) {
            (Some(Effort::None), _) => 0,
            (_, Some(asked)) => asked.min(limit - ANSWER_TOKENS.min(limit.div_ceil(4))),
            (Some(Effort::Low), _) => limit / 4,
            (Some(Effort::Medium), _) => limit / 2,
            _ => limit - limit.div_ceil(4),
        }
    }
}
