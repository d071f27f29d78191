//! A schema, which must be refused, or else give a grammar that has no dead end and writes what fits.

use std::fs;

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};
use tallow_grammar::{Matcher, Reading, Rule, Spacing};

use crate::grammar_tests::{END, TOKENS, Walker, for_answer, for_arguments, start};
use crate::{in_repository, listing};

/// Parts of the keywords that may be left to the final check.
const PARTLY_HELD: [&str; 13] = [
    "oneOf",
    "not",
    "if",
    "contains",
    "uniqueItems",
    "dependen",
    "unevaluated",
    "pattern",
    "format",
    "multipleOf",
    "minProperties",
    "Ref",
    "schema",
];

/// Every object that the grammar's tests spell out in JSON, within others too.
pub fn seeds() -> Vec<Value> {
    let files = listing(&in_repository("crates/grammar/tests"));
    let sources: String = files.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
    let literal = |(at, _)| Deserializer::from_str(&sources[at..]).into_iter().next()?.ok();
    sources.match_indices("{\"").filter_map(literal).collect()
}

pub fn run(input: &[u8]) {
    let Ok(json) = serde_json::from_slice::<Value>(input) else { return };
    match input.len() % 6 {
        0 => arguments(&json, Reading::Strict),
        1 => arguments(&json, Reading::Lenient),
        2 => answer(&json, Reading::LenientAndChecked),
        _ => answer(&json, Reading::Strict),
    };
}

fn answer(json: &Value, reading: Reading) -> Option<()> {
    let schema = for_answer(json, reading).ok()?;
    let answer = write(&Rule::Json(schema.clone(), Spacing::Compact))?;
    serde_json::from_str::<IgnoredAny>(&answer).unwrap_or_else(|error| panic!("{answer}: {error}"));
    let (misfit, text) = (schema.check(&answer).err()?, json.to_string());
    let is_excused = reading != Reading::Strict
        || lists_a_structure(json)
        || PARTLY_HELD.iter().any(|keyword| text.contains(keyword));
    assert!(is_excused, "{answer}: {misfit}");
    None
}

fn lists_a_structure(json: &Value) -> bool {
    let is_structure = |value: &Value| value.is_array() || value.is_object();
    let mut listed = json["enum"].as_array().into_iter().flatten().chain(json.get("const"));
    let members = json.as_object().into_iter().flat_map(|members| members.values());
    listed.any(is_structure) || members.chain(json.as_array().into_iter().flatten()).any(lists_a_structure)
}

fn arguments(json: &Value, reading: Reading) -> Option<()> {
    let schema = for_arguments(json, reading).ok()?;
    let texts = schema.fields().iter().chain(schema.other_fields()).filter_map(|field| field.text_rule("\n</"));
    texts.take(2).try_for_each(|rule| start(&rule).ok().map(drop))
}

/// `None` if the grammar is refused, or the text is long.
fn write(rule: &Rule) -> Option<String> {
    let walker = Walker { tokens: &TOKENS, end: END, max_tokens: 120 };
    walker.walk(start(rule).ok()?, 0, Matcher::mask).unwrap()
}
