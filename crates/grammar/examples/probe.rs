//! Tries strict schemas for `scripts/schema-check`.
//!
//! Each line of input is `{"schema", "walks": N, "instances": [JSON text]}`. Its line of output is `{"refused": why}`,
//! or what came of each random walk and each instance.

#[path = "../tests/common/mod.rs"]
mod common;

use serde_json::{Value, json};
use tallow_grammar::{Error, Rule, Spacing};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for line in std::io::stdin().lines() {
        let request = serde_json::from_str(&line?)?;
        println!("{}", probe(&request).unwrap_or_else(|error| json!({"refused": error.0})));
    }
    Ok(())
}

fn probe(request: &Value) -> Result<Value, Error> {
    let schema = common::for_answer(&request["schema"], true)?;
    let rule = Rule::Json(schema.clone(), Spacing::Compact);
    common::start(&rule)?;
    let checked = |text: &str| match schema.check(text) {
        Ok(()) => json!({"outcome": "delivered", "text": text}),
        Err(error) => json!({"outcome": "stopped", "why": error.0}),
    };
    let walks = (0..request["walks"].as_u64().unwrap_or(0)).map(|seed| match common::walk(&rule, seed) {
        Ok(Some(text)) => checked(&text),
        Ok(None) => json!({"outcome": "cut off"}),
        Err(error) => json!({"outcome": "failed", "why": error.0}),
    });
    let instances = request["instances"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let instances =
        instances.map(|text| if common::accepts(&rule, text) { checked(text) } else { json!({"outcome": "masked"}) });
    Ok(json!({"walks": walks.collect::<Value>(), "instances": instances.collect::<Value>()}))
}
