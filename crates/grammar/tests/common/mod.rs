//! A small vocabulary, and a model that writes at random.

// Each test, example and benchmark uses its own part of this.
#![allow(dead_code)]

use std::sync::LazyLock;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;
use tallow_grammar::{Compiler, Error, Matcher, Reading, Rule, Schema, Scope, Spacing};

pub const END: u32 = 256;
pub const CONTROL: u32 = 257;
/// Tokens that reach across lexemes, as real ones do.
const WORDS: [&str; 12] =
    ["{\"", "\":", "\":\"", "\",\"", "\"}", "},", "name", "true", "123", "\n</", "<tool_call>", "é"];

/// Every byte, two control tokens, and a few words.
pub static TOKENS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let control = [b"\xFF<end>".to_vec(), b"\xFF<control>".to_vec()];
    (0..=255).map(|byte| vec![byte]).chain(control).chain(WORDS.map(Vec::from)).collect()
});
static COMPILER: LazyLock<Compiler> = LazyLock::new(|| Compiler::new(&TOKENS, &[END], tokenize).unwrap());

/// Takes the longest token at each step.
pub fn tokenize(text: &str) -> Vec<u32> {
    let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
    while let Some(token) = (0..TOKENS.len()).filter(|&i| rest.starts_with(&TOKENS[i])).max_by_key(|&i| TOKENS[i].len())
    {
        rest = &rest[TOKENS[token].len()..];
        tokens.push(token as u32);
    }
    tokens
}

pub fn allowed(mask: &[u32]) -> Vec<u32> {
    let mut tokens = Vec::new();
    for (first, &word) in (0..).step_by(32).zip(mask).filter(|(_, word)| **word != 0) {
        tokens.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit));
    }
    tokens
}

pub fn for_answer(schema: &Value, reading: impl Into<Reading>) -> Result<Schema, Error> {
    Schema::new(schema, reading, Scope::default())
}

pub fn for_arguments(schema: &Value, reading: impl Into<Reading>) -> Result<Schema, Error> {
    Schema::for_arguments(schema, reading, Scope::default())
}

pub fn start(rule: &Rule) -> Result<Matcher, Error> {
    COMPILER.compile(rule, Scope::default())
}

pub fn json(schema: Value) -> Rule {
    Rule::Json(for_answer(&schema, true).unwrap(), Spacing::Compact)
}

/// Whether a model could write this text and then stop.
pub fn accepts(rule: &Rule, text: &str) -> bool {
    let mut matcher = start(rule).unwrap();
    matcher.accept_bytes(text.as_bytes()).is_ok() && allowed(&matcher.mask().unwrap()).contains(&END)
}

pub struct Walker<'a> {
    pub tokens: &'a [Vec<u8>],
    pub end: u32,
    pub max_tokens: usize,
}

impl Walker<'_> {
    /// Draws tokens from the masks, with a growing taste for those that close something. None if it was cut off.
    pub fn walk(
        &self,
        mut matcher: Matcher,
        seed: u64,
        mut mask: impl FnMut(&mut Matcher) -> Result<Vec<u32>, Error>,
    ) -> Result<Option<String>, Error> {
        let (mut random, mut text, mut written) = (ChaCha8Rng::seed_from_u64(seed), Vec::new(), 0);
        let closes = |&token: &u32| {
            token == self.end
                || matches!(self.tokens[token as usize][..], [b'"' | b']' | b'}' | b',' | b'@' | b'.' | b':'])
        };
        let closers: Vec<_> = (0..self.tokens.len() as u32).filter(closes).collect();
        while written < self.max_tokens {
            let mut next = matcher.forced();
            if next.is_empty() {
                let any = allowed(&mask(&mut matcher)?);
                let closing: Vec<_> =
                    closers.iter().copied().filter(|token| any.binary_search(token).is_ok()).collect();
                let is_closing = !closing.is_empty() && random.random_bool((0.1 + written as f64 / 1000.0).min(0.9));
                next.extend(if is_closing { &closing } else { &any }.choose(&mut random));
            }
            for token in next {
                matcher.accept(token)?;
                if token == self.end {
                    return Ok(Some(String::from_utf8(text).expect("grammars write UTF-8")));
                }
                text.extend(&self.tokens[token as usize]);
                written += 1;
            }
        }
        Ok(None)
    }
}

pub fn walk(rule: &Rule, seed: u64) -> Result<Option<String>, Error> {
    Walker { tokens: &TOKENS, end: END, max_tokens: 8192 }.walk(start(rule)?, seed, Matcher::mask)
}
