//! How errors look on the wire.

use schemars::JsonSchema;
use serde::Serialize;
use tallow_chat::{Error, ErrorKind};

use crate::{Format, MessagesRequest};

/// A message may quote a request, which can be far longer.
const MAX_CHARACTERS: usize = 4096;

/// The HTTP status, `type` and `code` of each kind.
fn describe(kind: ErrorKind) -> (u16, &'static str, Option<&'static str>) {
    match kind {
        ErrorKind::Authentication => (401, "authentication_error", None),
        ErrorKind::Forbidden => (403, "permission_error", None),
        ErrorKind::RateLimited { .. } => (429, "rate_limit_error", None),
        ErrorKind::Quota => (429, "insufficient_quota", Some("insufficient_quota")),
        ErrorKind::Conflict => (409, "invalid_request_error", None),
        ErrorKind::NotFound => (404, "not_found_error", None),
        ErrorKind::BodyTooLarge => (413, "invalid_request_error", None),
        ErrorKind::BodyTooSlow => (408, "timeout_error", None),
        ErrorKind::Malformed => (422, "invalid_request_error", None),
        ErrorKind::Invalid => (400, "invalid_request_error", None),
        ErrorKind::PromptTooLong => (400, "invalid_request_error", Some("context_length_exceeded")),
        ErrorKind::Misfit => (400, "invalid_request_error", Some("schema_enforcement_failed")),
        ErrorKind::Overloaded => (503, "overloaded_error", None),
        ErrorKind::Internal => (500, "api_error", None),
    }
}

pub fn status(error: &Error) -> u16 {
    describe(error.kind).0
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorBody {
    /// `error`, under `/v1/messages` alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    pub(crate) error: Problem,
}

#[derive(Serialize, JsonSchema)]
pub struct Problem {
    r#type: &'static str,
    pub message: String,
    #[serde(flatten)]
    pub code: Option<Code>,
}

#[derive(Serialize, JsonSchema)]
pub struct Code {
    pub code: &'static str,
    param: (),
}

impl ErrorBody {
    /// In the shape that the clients of `path` expect.
    pub fn new(error: &Error, path: &str) -> Self {
        let is_anthropic = path.starts_with(MessagesRequest::PATH);
        Self { r#type: is_anthropic.then_some("error"), ..error.into() }
    }
}

impl From<&Error> for ErrorBody {
    fn from(error: &Error) -> Self {
        let (_, kind, code) = describe(error.kind);
        let code = code.map(|code| Code { code, param: () });
        Self {
            r#type: None,
            error: Problem { r#type: kind, message: format!("{:.MAX_CHARACTERS$}", error.message), code },
        }
    }
}
