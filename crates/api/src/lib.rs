//! The wire formats, each to and from [`Request`] and [`Event`]. Nothing here does I/O.

pub mod accounts;
mod body;
mod chat;
mod common;
mod errors;
mod frames;
mod json;
mod messages;
mod models;
mod openai;
mod openapi;
mod parts;
mod responses;
mod seal;
mod shapes;

pub use body::{Body, parse};
pub use chat::ChatRequest;
pub use errors::{ErrorBody, status};
pub use frames::Frames;
pub use messages::MessagesRequest;
pub use models::{Capabilities, ModelInfo, ModelList};
pub use openapi::openapi;
pub use responses::ResponsesRequest;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tallow_chat::{Error, Event, OutputFormat, Request, Result};

/// The fields of a request that are particular to its format.
pub trait Format: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const PATH: &str;
    /// Where the same body is counted instead of run.
    const COUNT_PATH: &str;
    const LEAST_MAX_TOKENS: usize = 1;

    type Writer: Writer;
    type Count: Serialize + JsonSchema + Send;

    /// One that is required only in the absence of another.
    fn missing_field(&self) -> Option<&str> {
        None
    }

    fn output_format(&self) -> OutputFormat;

    /// Completes `request`, which holds the fields that all formats share. `model` is the canonical id.
    fn translate(self, request: &mut Request, model: &str) -> Result<Self::Writer>;

    /// A private prompt's tokens are not given out.
    fn count(prompt: Vec<u32>, is_private: bool) -> Self::Count;
}

/// Writes one reply, as a stream or whole.
pub trait Writer: Send + Sized + 'static {
    type Reply: Serialize + JsonSchema;

    /// The reply's own id.
    fn id(&self) -> &str;

    fn open(&mut self, prompt_tokens: usize, out: &mut Frames);

    fn write(&mut self, event: Event, out: &mut Frames);

    /// For when there has been nothing to send for a while.
    fn keep_alive(&mut self, out: &mut Frames);

    /// All that was written, in one piece.
    fn into_reply(self) -> Self::Reply;

    /// The unstreamed reply, from all of its events.
    fn fold(mut self, events: Vec<Event>) -> Result<Self::Reply, Error> {
        for event in events {
            match event {
                Event::Failed(error) => return Err(error),
                event => self.write(event, &mut Frames::discarded()),
            }
        }
        Ok(self.into_reply())
    }
}

fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
