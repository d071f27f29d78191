//! Anthropic Messages.

mod block;
mod content;
mod object;
mod reply;
mod request;
mod search;

pub use request::MessagesRequest;
