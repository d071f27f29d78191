//! Strings: their patterns, formats and lengths, as one terminal.

use std::collections::HashMap;

use llguidance::derivre::Regex;
use serde_json::Value;

use super::array::MAX_COUNT;
use super::cases::Case;
use super::lower::Lowering;
use super::types::Types;
use super::{format, pattern};
use crate::Result;
use crate::terminal::Terminal;

/// The lexer has states for every length that it counts. A higher `maxLength` is left to the final check.
const MAX_COUNTED_LENGTH: usize = 16_384;

/// How a string is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quoting {
    Json,
    /// JSON with one spelling for each character, so that no key can pose as another.
    Key,
    Raw,
}

impl Quoting {
    pub fn any_string(self) -> Terminal {
        self.string(format!("{}*", self.character()))
    }

    fn character(self) -> &'static str {
        match self {
            Self::Json => concat!(
                r#"(?:[^"\\\x00-\x1F]|\\(?:["\\/bfnrt]|u(?i-u:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}"#,
                r"|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})))"
            ),
            Self::Key => r#"(?:[^"\\\x00-\x1F]|\\["\\bfnrt])"#,
            Self::Raw => "(?s:.)",
        }
    }

    pub fn string(self, content: String) -> Terminal {
        Terminal::Regex(if self == Self::Raw { content } else { format!("\"(?:{content})\"") })
    }
}

/// What has been worked out about terminals, which real schemas repeat often.
#[derive(Default)]
pub struct Strings {
    translations: HashMap<(String, Quoting), Option<Terminal>>,
    searches: HashMap<String, Option<Regex>>,
    emptiness: HashMap<String, Option<bool>>,
}

impl<'a> Lowering<'a> {
    /// None if no string fits. A pattern that the lexer can't hold, alone or with the rest, is left to the final check.
    pub fn string(&mut self, case: &Case, quoting: Quoting) -> Result<Option<Terminal>> {
        let (min, max) = lengths(case);
        if min > max.unwrap_or(MAX_COUNT) {
            return Ok(None);
        }
        let mut conditions = Vec::new();
        for pattern in patterns(case) {
            conditions.extend(self.translate(&pattern, quoting)?);
        }
        let max_text = max.map_or(String::new(), |max| max.to_string());
        let sized = quoting.string(format!("{}{{{min},{max_text}}}", quoting.character()));
        if conditions.is_empty() {
            return Ok(Some(sized));
        }
        conditions.extend((min > 0 || max.is_some()).then(|| sized.clone()));
        while !conditions.is_empty() {
            let all = Terminal::And(conditions.clone());
            match self.is_empty(&all)? {
                Some(is_empty) => return Ok((!is_empty).then_some(all)),
                None => conditions.pop(),
            };
        }
        Ok(Some(sized))
    }

    /// All the strings that fit `schemas`.
    pub fn strings_of(&mut self, schemas: &[&'a Value], quoting: Quoting) -> Result<Terminal> {
        let mut ways = Vec::new();
        for case in self.viable_cases(schemas)? {
            match self.listed(&case, Types::STRING)? {
                Some(values) => ways.extend(values.iter().map(|value| match (quoting, value) {
                    (Quoting::Raw, Value::String(text)) => Terminal::Literal(text.clone()),
                    _ => Terminal::Literal(value.to_string()),
                })),
                None if case.types(case.implied_types()).intersects(Types::STRING) => {
                    ways.extend(self.string(&case, quoting)?)
                }
                None => {}
            }
        }
        Ok(Terminal::Or(ways))
    }

    pub fn string_fits(&mut self, case: &Case, text: &str) -> Result<bool> {
        self.spend(text.len() / 16 + case.parts.len())?;
        let (min, max) = case.counts("minLength", "maxLength");
        for pattern in patterns(case) {
            if self.matches(&pattern, text)? == Some(false) {
                return Ok(false);
            }
        }
        Ok((min..=max.unwrap_or(usize::MAX)).contains(&text.chars().count()))
    }

    /// None if only the final check can tell.
    pub fn matches(&mut self, pattern: &str, text: &str) -> Result<Option<bool>> {
        if !self.strings.searches.contains_key(pattern) {
            let search = self.translate(pattern, Quoting::Raw)?.and_then(|terminal| terminal.automaton());
            self.strings.searches.insert(pattern.into(), search);
        }
        // Taken out, so that each step can be paid for.
        let Some(mut search) = self.strings.searches.get_mut(pattern).and_then(Option::take) else { return Ok(None) };
        let mut state = search.initial_state();
        for byte in text.bytes() {
            let before = search.cost();
            state = search.transition(state, byte);
            self.spend((search.cost() - before) as usize / 16)?;
        }
        self.spend(1 + text.len() / 64)?;
        let matches = search.is_accepting(state);
        self.strings.searches.insert(pattern.into(), Some(search));
        Ok(Some(matches))
    }

    pub fn keys_matching(&mut self, pattern: &str) -> Result<Option<Terminal>> {
        let Some(keys) = self.translate(pattern, Quoting::Key)? else { return Ok(None) };
        Ok(self.is_empty(&keys)?.map(|_| keys))
    }

    /// None if the lexer can't tell.
    pub fn is_empty(&mut self, terminal: &Terminal) -> Result<Option<bool>> {
        let key = terminal.to_string();
        self.spend(key.len() / 16)?;
        if let Some(&is_empty) = self.strings.emptiness.get(&key) {
            return Ok(is_empty);
        }
        let mut automaton = terminal.automaton();
        self.spend(automaton.as_ref().map_or(2000, |automaton| 20 + automaton.cost() as usize / 16))?;
        let is_empty = automaton.as_mut().map(Regex::always_empty);
        self.strings.emptiness.insert(key, is_empty);
        Ok(is_empty)
    }

    fn translate(&mut self, pattern: &str, quoting: Quoting) -> Result<Option<Terminal>> {
        let entry = self.strings.translations.entry((pattern.into(), quoting));
        let terminal = entry.or_insert_with(|| pattern::translate(pattern, quoting)).clone();
        self.spend(terminal.as_ref().map_or(pattern.len(), |terminal| terminal.to_string().len()) / 16)?;
        Ok(terminal)
    }
}

/// Whether the grammar takes any string.
pub fn is_free(case: &Case) -> bool {
    lengths(case) == (0, None) && patterns(case).is_empty() && !case.has("enum") && !case.has("const")
}

fn lengths(case: &Case) -> (usize, Option<usize>) {
    let (min, max) = case.counts("minLength", "maxLength");
    (min, max.filter(|&max| max <= MAX_COUNTED_LENGTH || max < min))
}

fn patterns(case: &Case) -> Vec<String> {
    let formats = case.all("format").filter_map(Value::as_str).filter_map(format::pattern);
    case.all("pattern").filter_map(Value::as_str).map(String::from).chain(formats).collect()
}
