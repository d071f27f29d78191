//! What a model may write.

use blake3::{Hash, Hasher};

use crate::{Schema, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Spacing {
    /// `{"a":1,"b":2}`
    Compact,
    /// `{"a": 1, "b": 2}`
    Spaced,
}

/// Where two alternatives begin alike, the lexer follows the longer lexeme and never backs up. Literals are immune
/// among themselves, but free text or a JSON string takes over from a literal that starts at the same place.
#[derive(Clone, Debug)]
pub enum Rule {
    Literal(String),
    Json(Schema, Spacing),
    /// Any text, up to and including the first occurrence of this string.
    TextUntil(String),
    /// Before a literal in a sequence, it ends as soon as both have matched.
    Regex(String),
    /// A match of the regex but for these, as one lexeme. It runs side by side with any other lexeme that starts alike.
    Word {
        regex: String,
        except: Vec<String>,
    },
    Lark(String),
    Sequence(Vec<Rule>),
    Choice(Vec<Rule>),
    Optional(Box<Rule>),
    /// Zero or more times.
    Repeat(Box<Rule>),
}

impl Rule {
    pub fn word(text: &str) -> Self {
        Self::Word { regex: regex::escape(text), except: Vec::new() }
    }

    /// Equal for rules with equal contents, within a scope.
    pub(crate) fn key(&self, scope: Scope) -> Hash {
        let mut hasher = scope.hasher();
        self.feed(&mut hasher);
        hasher.finalize()
    }

    fn feed(&self, hasher: &mut Hasher) {
        let (tag, bytes, children): (u8, &[u8], &[Rule]) = match self {
            Self::Literal(text) => (0, text.as_bytes(), &[]),
            Self::Json(schema, Spacing::Compact) => (1, schema.key().as_bytes(), &[]),
            Self::Json(schema, Spacing::Spaced) => (2, schema.key().as_bytes(), &[]),
            Self::TextUntil(close) => (3, close.as_bytes(), &[]),
            Self::Regex(regex) => (5, regex.as_bytes(), &[]),
            Self::Word { regex, except } => {
                hasher.update(&[11]).update(&except.len().to_le_bytes());
                except.iter().for_each(|word| Self::Literal(word.clone()).feed(hasher));
                (11, regex.as_bytes(), &[])
            }
            Self::Lark(grammar) => (6, grammar.as_bytes(), &[]),
            Self::Sequence(rules) => (7, &[], rules),
            Self::Choice(rules) => (8, &[], rules),
            Self::Optional(rule) => (9, &[], std::slice::from_ref(rule)),
            Self::Repeat(rule) => (10, &[], std::slice::from_ref(rule)),
        };
        hasher.update(&[tag]).update(&bytes.len().to_le_bytes()).update(&children.len().to_le_bytes()).update(bytes);
        children.iter().for_each(|child| child.feed(hasher));
    }
}
