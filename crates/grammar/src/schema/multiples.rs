//! `multipleOf`: a regex where the step divides 1, and otherwise llguidance's automaton of remainders.

use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Value, json};

use super::cases::Case;
use super::number::{MAX_FRACTION_DIGITS, bounds, float};
use crate::terminal::Terminal;

/// llguidance keeps remainders in 32 bits.
const MAX_STEP_CHARS: usize = 9;
/// Its lexer visits every remainder before it allows a digit, and runs out of fuel at some tens of thousands.
const MAX_REMAINDERS: u32 = 10_000;
const MAX_LISTED: f64 = 256.0;
/// Multiples stay where a float holds every integer.
const MAX_MULTIPLE: f64 = 9e15;

/// What may follow the point, if the only step divides 1. llguidance misses some such multiples, as -0.5 of 0.25.
pub fn fractions(case: &Case) -> Option<String> {
    let [step] = case.all("multipleOf").map(float).collect::<Vec<_>>()[..] else { return None };
    let places = step.to_string().strip_prefix("0.")?.len();
    if step.to_string().trim_start_matches(['0', '.']) == "1" {
        return Some(format!("[0-9]{{1,{}}}", places.min(MAX_FRACTION_DIGITS)));
    }
    let count = (2..=200).find(|&count| f64::from(count) * step == 1.0).filter(|_| places <= 6)?;
    let ways = (1..count).map(|i| format!("{:.places$}", f64::from(i) * step)[2..].trim_end_matches('0').to_string());
    Some(format!("(?:0|{})0?", ways.collect::<Vec<_>>().join("|")))
}

/// The schema for llguidance, if there is a `multipleOf` that it can take.
pub fn schema(case: &Case, is_integer: bool) -> Option<Value> {
    let mut room = MAX_REMAINDERS;
    let is_small = |step: &&Value| {
        let text = Some(float(step).to_string()).filter(|text| text.len() <= MAX_STEP_CHARS);
        let remainders = text.and_then(|text| text.replace('.', "").parse::<u32>().ok());
        remainders.filter(|count| (1..=room).contains(count)).inspect(|count| room /= count).is_some()
    };
    let steps: Vec<_> = case.all("multipleOf").filter(is_small).map(|step| json!({"multipleOf": step})).collect();
    // A multiple of a whole step is an integer, and is best written as one.
    let is_integer = is_integer || case.all("multipleOf").any(|step| float(step).fract() == 0.0);
    let kind = if is_integer { "integer" } else { "number" };
    let mut schema = json!({"type": kind, "minimum": -MAX_MULTIPLE, "maximum": MAX_MULTIPLE, "allOf": steps});
    let (lower, upper) = bounds(case);
    for (bound, keywords) in [(lower, ["exclusiveMinimum", "minimum"]), (upper, ["exclusiveMaximum", "maximum"])] {
        if let Some((bound, inclusive)) = bound.filter(|bound| float(bound.0).abs() < MAX_MULTIPLE) {
            schema[keywords[usize::from(inclusive)]] = bound.clone();
        }
    }
    (!steps.is_empty()).then_some(schema)
}

/// For a whole step that is too large for llguidance: its multiples if the range has few, or else what ends as they do.
pub fn of_large_step(case: &Case) -> Option<Terminal> {
    let step = case.all("multipleOf").map(float).find(|&step| step.fract() == 0.0 && step < MAX_MULTIPLE)?;
    if let (Some((lower, _)), Some((upper, _))) = bounds(case)
        && float(lower).abs().max(float(upper).abs()) < MAX_MULTIPLE
        && (float(upper) - float(lower)) / step <= MAX_LISTED
    {
        let times = (float(lower) / step).floor() as i64..=(float(upper) / step).ceil() as i64;
        return Some(Terminal::Or(times.map(|times| Terminal::Literal((times * step as i64).to_string())).collect()));
    }
    let digits = step.to_string();
    Some(Terminal::regex(format!("0|-?[1-9][0-9]*{}", &digits[digits.trim_end_matches('0').len()..])))
}

/// None if llguidance can't take the schema.
pub fn is_satisfiable(schema: &Value) -> Option<bool> {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema.clone()));
    match catch_unwind(AssertUnwindSafe(|| grammar.to_internal(None, ParserLimits::default()))) {
        Ok(_) => Some(true),
        Err(error) => error.to_string().starts_with("Unsatisfiable").then_some(false),
    }
}
