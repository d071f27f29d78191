//! From messages made of blocks to a conversation.

use std::collections::HashMap;
use std::fmt::Arguments;

use schemars::JsonSchema;
use serde::Deserialize;
use tallow_chat::{Content, Input, Message, Part, Payload, Result, Search, Tool, ToolCall, Turn};

use super::block::{Block, BlockSource};
use crate::parts::{Piece, only_text};
use crate::shapes::{Object, TextOrList};

/// Claude Code starts its system prompt with a block that changes between conversations and would defeat the cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
pub struct InputMessage {
    role: MessagesRole,
    content: TextOrList<Block>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MessagesRole {
    System,
    User,
    Assistant,
}

pub struct History {
    pub messages: Vec<Message>,
    /// Each leaves at its first reference.
    deferred: HashMap<String, Tool>,
    /// The query of each search whose results have yet to come.
    queries: HashMap<String, String>,
}

/// What a list of blocks holds, other than tool results.
#[derive(Default)]
struct Contents {
    parts: Vec<Part>,
    reasoning: Vec<String>,
    calls: Vec<ToolCall>,
    found_tools: Vec<Tool>,
}

impl History {
    pub fn new(deferred: impl Iterator<Item = Tool>) -> Self {
        let deferred = deferred.map(|tool| (tool.name.name.clone(), tool)).collect();
        Self { messages: Vec::new(), deferred, queries: HashMap::new() }
    }

    pub fn read(&mut self, system: Option<TextOrList<Block>>, messages: Vec<Object<InputMessage>>) -> Result<()> {
        let mut system = self.contents(system, format_args!("system"))?.parts;
        if let Some(Part::Text(first)) = system.first_mut()
            && first.starts_with(BILLING_BLOCK)
        {
            *first = first.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
        }
        system.retain(|part| !is_empty(part));
        if !system.is_empty() {
            self.messages.push(Message::System(only_text(Content(system))?));
        }

        for (index, Object(InputMessage { role, content })) in messages.into_iter().enumerate() {
            let before = self.messages.len();
            let mut contents = self.contents(Some(content), format_args!("messages[{index}].content"))?;
            let found_tools = std::mem::take(&mut contents.found_tools);
            self.messages.extend((!found_tools.is_empty()).then_some(Message::Tools(found_tools)));
            if contents.parts.iter().all(is_empty) && contents.calls.is_empty() && self.messages.len() > before {
                continue;
            }
            self.messages.push(match role {
                MessagesRole::System => Message::System(only_text(Content(contents.parts))?),
                MessagesRole::User => Message::User(Content(contents.parts)),
                MessagesRole::Assistant => Message::Assistant(contents.into_turn()?),
            });
        }
        Ok(())
    }

    /// Tool results become messages of their own, at once.
    fn contents(&mut self, content: Option<TextOrList<Block>>, place: Arguments) -> Result<Contents> {
        let (mut all, blocks) =
            (Contents::default(), content.map(|content| content.into_list(|text| Block::Text { text })));
        for (index, block) in blocks.into_iter().flatten().enumerate() {
            let mut nested = |content| self.contents(content, format_args!("{place}[{index}].content"));
            let mut attach = |piece: Piece| piece.at(format_args!("{place}[{index}]")).map(|part| all.parts.push(part));
            match block {
                Block::Text { text } => all.parts.push(Part::Text(text)),
                Block::Thinking { thinking } => all.reasoning.push(thinking),
                Block::ToolUse { id, name, input } => {
                    let input = Input::Json(input.map(|input| input.to_string()).unwrap_or_default());
                    all.calls.push(ToolCall { id, name: name.into(), input });
                }
                Block::ToolResult { tool_use_id, content, is_error } => {
                    let Contents { mut parts, found_tools, .. } = nested(content)?;
                    match parts.first_mut() {
                        _ if is_error != Some(true) => {}
                        Some(Part::Text(first)) => first.insert_str(0, "Error: "),
                        _ => parts.insert(0, Part::Text("Error: ".into())),
                    }
                    self.messages.push(Message::ToolResult {
                        call_id: tool_use_id,
                        content: Content(parts),
                        found_tools,
                    });
                }
                Block::ToolReference { tool_name } => match self.deferred.remove(&tool_name) {
                    Some(tool) => all.found_tools.push(tool),
                    None => all.parts.push(Part::Text(format!("The tool {tool_name} is available."))),
                },
                Block::SearchResult { title, source, content } => {
                    all.parts.push(Part::Text(format!("{title} ({source})")));
                    all.parts.extend(nested(Some(content))?.parts);
                }
                Block::Image { source } => attach(match source {
                    BlockSource::Base64 { data, .. } => Piece::base64_image(&data),
                    BlockSource::Url { url } => Piece::image(url),
                    _ => Piece::NOT_INLINE,
                })?,
                Block::Document { source, title: name, context } => {
                    match source {
                        BlockSource::Base64 { media_type, data } => {
                            attach(Piece::file(
                                name,
                                Some(format!("data:{};base64,{data}", media_type.unwrap_or_default())),
                            ))?;
                        }
                        BlockSource::Text { data } => {
                            attach(Piece::Attached(Payload::File { name, charset: None, bytes: data.into() }))?;
                        }
                        BlockSource::Content { content } => {
                            all.parts.extend(name.map(Part::Text).into_iter().chain(nested(Some(content))?.parts));
                        }
                        BlockSource::Url { .. } | BlockSource::Stored => attach(Piece::NOT_INLINE)?,
                    }
                    all.parts.extend(context.map(Part::Text));
                }
                Block::ServerToolUse { id, input } => {
                    self.queries.extend(
                        input.as_ref().and_then(|input| input["query"].as_str()).map(|query| (id, query.into())),
                    );
                }
                Block::WebSearchToolResult { tool_use_id: id, content } => {
                    let search =
                        Search { query: self.queries.remove(&id).unwrap_or_default(), id, outcome: content.into() };
                    self.messages.extend(search.after(std::mem::take(&mut all).into_turn()?));
                }
                Block::ContainerUpload => attach(Piece::NOT_INLINE)?,
                Block::Opaque => {}
            }
        }
        Ok(all)
    }
}

impl Contents {
    fn into_turn(self) -> Result<Turn> {
        Ok(Turn { reasoning: self.reasoning.join("\n"), text: only_text(Content(self.parts))?, calls: self.calls })
    }
}

fn is_empty(part: &Part) -> bool {
    matches!(part, Part::Text(text) if text.is_empty())
}
