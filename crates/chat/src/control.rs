//! Keeps text that spells a control token from becoming one.
//!
//! Before a client's text goes into the template, each character that could open a control token gets a mark after
//! it. Whatever the template then cuts or joins, a control token in its output can only be the template's own.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use serde_json::{Map, Value};

/// Noncharacters, which Unicode sets aside for uses like this. A client's own are quoted, and come back intact.
const MARK: char = '\u{fdd0}';
const QUOTE: char = '\u{fdd1}';
const QUOTED_MARK: char = '\u{fdd2}';
/// Where a template wants no token to cross.
pub const SEAM: char = '\u{fdd4}';
const QUOTED_SEAM: char = '\u{fdd5}';

pub struct ControlTokens {
    spellings: AhoCorasick,
    pub ids: Vec<u32>,
    openers: BTreeSet<char>,
}

impl ControlTokens {
    pub fn new(tokens: &[(u32, String)]) -> Result<Self, BuildError> {
        let spellings = tokens.iter().map(|(_, spelling)| spelling);
        Ok(Self {
            openers: spellings.clone().filter_map(|spelling| spelling.chars().next()).collect(),
            spellings: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?,
            ids: tokens.iter().map(|&(id, _)| id).collect(),
        })
    }

    pub fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for character in text.chars() {
            match character {
                MARK => escaped.extend([QUOTE, QUOTED_MARK]),
                SEAM => escaped.extend([QUOTE, QUOTED_SEAM]),
                QUOTE => escaped.extend([QUOTE, QUOTE]),
                _ if self.openers.contains(&character) => escaped.extend([character, MARK]),
                _ => escaped.push(character),
            }
        }
        escaped
    }

    /// Escapes every string and key.
    pub fn escape_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(fields) => self.escape_fields(fields).into(),
            other => other.clone(),
        }
    }

    pub fn escape_fields(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(key, item)| (self.escape(key), self.escape_json(item))).collect()
    }

    /// The control tokens in rendered text, and where they are.
    pub fn find(&self, text: &str) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.spellings.find_iter(text).map(|found| (self.ids[found.pattern()], found.range()))
    }
}

pub fn unescape(text: &str) -> String {
    let (mut plain, mut characters) = (String::with_capacity(text.len()), text.chars());
    while let Some(character) = characters.next() {
        match character {
            MARK | SEAM => {}
            QUOTE => plain.extend(characters.next().map(|quoted| match quoted {
                QUOTED_MARK => MARK,
                QUOTED_SEAM => SEAM,
                _ => quoted,
            })),
            _ => plain.push(character),
        }
    }
    plain
}

/// Roughly the length that [`unescape`] would give.
pub fn unescaped_len(text: &str) -> usize {
    text.len() - text.matches(MARK).count() * MARK.len_utf8()
}

/// Whether a character must reach [`unescape`] as it is.
pub fn is_escape(character: char) -> bool {
    (MARK..=QUOTED_SEAM).contains(&character)
}
