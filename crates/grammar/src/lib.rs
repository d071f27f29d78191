//! JSON schemas and Lark grammars, as masks over a vocabulary.
//!
//! A [`Schema`] is a JSON schema lowered to a context-free grammar, with a validator for what no grammar can hold. A
//! [`Rule`] puts schemas and literal text together, a [`Compiler`] writes it in Lark for llguidance, and the resulting
//! [`Matcher`] follows one sequence's tokens.

mod client;
mod compiler;
mod lark;
mod matcher;
mod rule;
mod schema;
mod scope;
mod stack;
mod terminal;
mod vocabulary;

pub use compiler::Compiler;
pub use matcher::Matcher;
pub use rule::{Rule, Spacing};
pub use schema::{Field, Reading, Schema, Text};
pub use scope::Scope;

/// What is wrong and where, in words for the client.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    const MAX_CHARS: usize = 500;

    /// A library's message goes on to dump its state, and may quote any amount of the input.
    fn summary(context: &str, cause: impl ToString) -> Self {
        let cause = cause.to_string();
        let lines = cause.lines().map(str::trim).take_while(|line| !line.starts_with('<'));
        let cause: String = lines.collect::<Vec<_>>().join(" ").chars().take(Self::MAX_CHARS).collect();
        Self(format!("{context}: {cause}"))
    }
}
