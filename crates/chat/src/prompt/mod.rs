//! Turns a conversation into the text that its model was trained to read.

mod abilities;
mod effort;
pub mod images;
mod transcript;

use std::sync::Arc;

use abilities::Abilities;
use effort::Levels;
use images::split_contents;
pub use images::{ImageFormat, PlacedImage};
use serde_json::{Map, Value, json};
use transcript::Transcript;

use crate::answer::Place;
use crate::control::{ControlTokens, unescape};
use crate::dialect::Dialect;
use crate::template::Template;
use crate::{Effort, Error, Image, Request, Result};

/// Template variables that the server sets, beside the special tokens.
const RESERVED: [&str; 5] = ["seam", "messages", "tools", "add_generation_prompt", "continue_final_message"];
/// Follows the text of a turn that is to be continued. The prompt ends where it is found.
const UNFINISHED: char = '\u{fdd3}';

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<PlacedImage>,
    /// Where in its turn the prompt leaves the model.
    pub(crate) start: Place,
}

pub struct Renderer {
    template: Template,
    /// `bos_token`, `eos_token` and the like.
    special_tokens: Map<String, Value>,
    abilities: Abilities,
    levels: Levels,
    /// Whether even plain text must come as a list of parts, as in some templates that take images.
    needs_parts: bool,
    pub dialect: &'static Dialect,
    pub marks_reasoning: bool,
}

impl Renderer {
    pub fn new(
        source: &str,
        config: &Map<String, Value>,
        dialect: Option<&'static Dialect>,
    ) -> Result<Self, minijinja::Error> {
        let spelling = |token: &Value| token.as_str().or(token["content"].as_str()).map(Value::from);
        let special_tokens = config.iter().filter(|(name, _)| name.ends_with("_token"));
        let special_tokens =
            special_tokens.filter_map(|(name, token)| Some((name.clone(), spelling(token)?))).collect();
        let template = Template::new(source)?;
        let render_as = |needs_parts, mut messages: Vec<Value>, tools, more: Map<String, Value>| {
            split_contents(&mut messages, needs_parts);
            let mut variables = variables(&special_tokens, messages, tools, true);
            variables.extend(more);
            template.render(&variables).map(|text| unescape(&text))
        };
        let question = || vec![json!({"role": "user", "content": "probe"})];
        let [as_text, as_parts] = [false, true]
            .map(|form| render_as(form, question(), Vec::new(), Map::new()).is_ok_and(|text| text.contains("probe")));
        let needs_parts = as_parts && !as_text;
        let render = |messages, tools, more| render_as(needs_parts, messages, tools, more);
        let ask = |more| render(question(), Vec::new(), more);
        let sample = ask(Map::new())?;
        if !sample.contains("probe") {
            return Err(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, "it leaves out what users say"));
        }
        let (abilities, dialect) =
            Abilities::probe(&|messages, tools| render(messages, tools, Map::new()).ok(), dialect);
        let levels = Levels::probe(|level| ask(level).is_ok());
        let marks_reasoning = source.contains(dialect.thinking.close) || sample.contains(dialect.thinking.open);
        Ok(Self { template, special_tokens, abilities, levels, needs_parts, dialect, marks_reasoning })
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }

    /// Clients' text comes out escaped. The images are in the order that the template was given them.
    pub fn render(&self, request: &Request, control: &ControlTokens) -> Result<(String, Place, Vec<Arc<Image>>)> {
        let reserved = |name: &&String| RESERVED.contains(&name.as_str()) || self.special_tokens.contains_key(*name);
        if let Some(name) = request.template_arguments.keys().find(reserved) {
            return Err(Error::invalid(format!("chat_template_kwargs may not set `{name}`: the server does")));
        }
        let attempt = |abilities: Abilities| {
            let (mut messages, tools, images) = Transcript::write(request, abilities, self.dialect, control);
            split_contents(&mut messages, self.needs_parts);
            let mut variables = variables(&self.special_tokens, messages, tools, !request.continues_turn);
            variables.extend(request.effort_in_force().into_iter().flat_map(|effort| self.levels.variables(effort)));
            let arguments = request.template_arguments.iter();
            variables.extend(arguments.map(|(name, value)| (name.clone(), control.escape_json(value))));
            self.template.render(&variables).map(|text| (text, images))
        };
        // Templates have rules of their own on the order of roles, but every one takes users and assistants in turn.
        let text = attempt(self.abilities).or_else(|error| attempt(Abilities::NONE).map_err(|_| error));
        let refusal = |error| Error::invalid(format!("the model's chat template can't render these messages: {error}"));
        let (mut text, images) = text.map_err(refusal)?;

        if request.continues_turn {
            let end =
                text.rfind(UNFINISHED).ok_or_else(|| Error::invalid("the chat template can't continue a turn"))?;
            text.truncate(end);
            return Ok((text, Place::Answer, images));
        }
        if self.place_after(&text) == Place::Reasoning && request.effort_in_force() == Some(Effort::None) {
            text += self.dialect.thinking.cut;
        }
        let start = self.place_after(&text);
        Ok((text, start, images))
    }

    fn place_after(&self, prompt: &str) -> Place {
        let (prompt, thinking) = (prompt.trim_end(), &self.dialect.thinking);
        match &self.dialect.answer {
            _ if prompt.ends_with(thinking.open) => Place::Reasoning,
            Some(frame) if prompt.ends_with(frame.open) => Place::BeforeAnswer,
            Some(_) => Place::Between,
            None if prompt.ends_with(thinking.close) => Place::BeforeAnswer,
            None => Place::Start,
        }
    }
}

fn variables(
    special_tokens: &Map<String, Value>,
    messages: Vec<Value>,
    tools: Vec<Value>,
    opens_turn: bool,
) -> Map<String, Value> {
    let mut variables = special_tokens.clone();
    variables.insert("messages".into(), messages.into());
    variables.insert("tools".into(), (!tools.is_empty()).then_some(tools).into());
    variables.insert("documents".into(), Value::Null);
    variables.insert("add_generation_prompt".into(), opens_turn.into());
    variables
}
