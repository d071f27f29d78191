//! OpenAI Chat Completions.

mod object;
mod reply;
mod request;

pub use request::ChatRequest;
