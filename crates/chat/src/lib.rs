//! The one request type and the one event stream behind every wire format, and the text work between them and
//! the engine: a conversation becomes a prompt, a grammar steers the answer, and its tokens become events.

mod answer;
mod built_in;
mod content;
mod control;
mod dialect;
mod error;
mod event;
mod format;
mod guide;
mod limits;
mod message;
mod prompt;
mod request;
mod search;
mod shape;
mod size;
mod template;
mod tiktoken;
mod tool;
mod vocabulary;

pub use answer::{Answer, Scores};
pub use content::{Attachment, Content, Image, Part, Payload};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Finish, TokenScore, TokenScores, Usage};
pub use format::{ChatFormat, FormatSource};
pub use limits::at_most;
pub use message::{Log, Message, Turn};
pub use prompt::{ImageFormat, PlacedImage, Prompt};
pub use request::{Effort, Memory, OutputFormat, Request, Sampling};
pub use search::{Citation, Search, SearchFailure, Source, WebSearch};
pub use shape::Shape;
pub use tallow_grammar::Scope;
pub use template::Template;
pub use tiktoken::tokenizer_from_tiktoken;
pub use tool::{Input, MAX_NAME_BYTES, Syntax, Tool, ToolCall, ToolChoice, ToolName};
pub use vocabulary::Vocabulary;

/// `prefix` and 32 random hex digits.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}
