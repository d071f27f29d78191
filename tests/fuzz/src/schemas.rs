//! A schema, which must be refused, or else give a grammar that writes JSON and has no dead end.

use std::fs;

use serde_json::{Deserializer, Value};
use tallow_grammar::{Matcher, Reading, Rule, Spacing};

use crate::grammar_tests::{END, TOKENS, Walker, for_answer, for_arguments, start};
use crate::{in_repository, listing};

/// Every object that the grammar's tests spell out in JSON, within others too.
pub fn seeds() -> Vec<Value> {
    let files = listing(&in_repository("crates/grammar/tests"));
    let sources: String = files.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
    let literal = |(at, _)| Deserializer::from_str(&sources[at..]).into_iter().next()?.ok();
    sources.match_indices("{\"").filter_map(literal).collect()
}

pub fn run(input: &[u8]) {
    let Ok(json) = serde_json::from_slice::<Value>(input) else { return };
    let reading = [Reading::Strict, Reading::Lenient, Reading::LenientAndChecked][input.len() % 3];
    if let Ok(schema) = for_answer(&json, reading)
        && let Some(answer) = write(&Rule::Json(schema.clone(), Spacing::Compact))
    {
        serde_json::from_str::<serde::de::IgnoredAny>(&answer).unwrap_or_else(|error| panic!("{answer}: {error}"));
        drop(schema.check(&answer));
    }
    if let Ok(schema) = for_arguments(&json, reading) {
        for field in schema.fields().iter().chain(schema.other_fields()).take(3) {
            field.text_rule("\n</").as_ref().and_then(write);
        }
    }
}

/// `None` if the grammar is refused, or the text is long.
fn write(rule: &Rule) -> Option<String> {
    let walker = Walker { tokens: &TOKENS, end: END, max_tokens: 200 };
    walker.walk(start(rule).ok()?, 0, Matcher::mask).unwrap()
}
