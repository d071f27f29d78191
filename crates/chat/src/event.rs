//! What a request produces, whichever format will carry it. An unstreamed reply is these events, folded.

use crate::{Citation, Error, Search, ToolCall};

/// A request's events end with exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Reasoning(String),
    /// Whole characters of the answer. The text is empty only if there are scores to deliver.
    Text {
        text: String,
        scores: Vec<TokenScores>,
    },
    ToolCall(ToolCall),
    /// The server is running a search, whose outcome is the next event.
    Searching {
        id: String,
        query: String,
    },
    Searched(Search),
    /// Ends a stretch of text.
    Cited(Vec<Citation>),
    Finished {
        reason: Finish,
        usage: Usage,
    },
    Failed(Error),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished { .. } | Self::Failed(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    EndOfTurn,
    StopString(String),
    ToolCalls,
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Of the prompt tokens.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Of the completion tokens.
    pub reasoning_tokens: usize,
    /// Those that succeeded.
    pub searches: usize,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            cached_tokens: self.cached_tokens + other.cached_tokens,
            completion_tokens: self.completion_tokens + other.completion_tokens,
            reasoning_tokens: self.reasoning_tokens + other.reasoning_tokens,
            searches: self.searches + other.searches,
        }
    }
}

/// A generated token, and the likeliest ones at its position.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenScores {
    pub chosen: TokenScore,
    pub top: Vec<TokenScore>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenScore {
    /// Not always whole characters.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}
