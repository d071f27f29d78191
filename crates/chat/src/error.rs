pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was refused or failed. The message is for the client, and may quote its request: don't log it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Authentication,
    Forbidden,
    /// The account may try again after this long.
    RateLimited {
        seconds: u32,
    },
    Quota,
    NotFound,
    Conflict,
    BodyTooLarge,
    BodyTooSlow,
    /// A field is missing or of the wrong type.
    Malformed,
    Invalid,
    PromptTooLong,
    /// What the model wrote breaks a part of its schema that no grammar could hold.
    Misfit,
    Overloaded,
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn misfit(what: &str, problem: &dyn std::fmt::Display) -> Self {
        Self::new(ErrorKind::Misfit, format!("the model's {what} doesn't fit its schema: {problem}"))
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(ErrorKind::Internal, message)
    }
}
