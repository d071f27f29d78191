//! OpenAI Responses.

mod input;
mod object;
mod reply;
mod request;
mod search;
mod stream;
mod tools;

pub use request::ResponsesRequest;
