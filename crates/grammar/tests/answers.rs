//! Whole answers: random walks through the masks, and the final check.

mod common;

use common::{accepts, for_answer, json, walk};
use serde_json::{Value, json};
use tallow_grammar::{Rule, Schema, Scope, Spacing};

fn every_walk_is_valid(schema: &Value) {
    let built = for_answer(schema, true).unwrap();
    for seed in 0..30 {
        let text = walk(&Rule::Json(built.clone(), Spacing::Compact), seed).unwrap().expect("it ends");
        built.check(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
    }
}

#[test]
fn generated_schemas_need_no_final_check() {
    for line in include_str!("schemas.jsonl").lines() {
        every_walk_is_valid(&serde_json::from_str::<Value>(line).unwrap()["schema"]);
    }
}

#[test]
fn formats_write_only_valid_strings() {
    let formats = "date time date-time duration email hostname ipv4 ipv6 uuid uri uri-reference iri json-pointer";
    for format in formats.split(' ') {
        let schema = json!({"type": "string", "format": format});
        assert!(!accepts(&json(schema.clone()), r#""not one""#), "{format}");
        every_walk_is_valid(&schema);
    }
}

#[test]
fn the_final_check_names_what_no_grammar_holds() {
    let cases = [
        (json!({"type": "array", "uniqueItems": true}), "[1,1]", "uniqueItems"),
        (json!({"not": {"const": 1}}), "1", "not"),
        (json!({"oneOf": [{"type": "integer"}, {"minimum": 0}]}), "1", "oneOf"),
        (json!({"type": "string", "pattern": r"^(a)\1$"}), r#""b""#, "pattern"),
        (json!({"if": {"const": 1}, "then": {"minimum": 2}}), "1", "minimum"),
    ];
    for (inner, value, keyword) in cases {
        let (schema, text) = (json!({"properties": {"x": inner}}), format!(r#"{{"x":{value}}}"#));
        assert!(accepts(&json(schema.clone()), &text), "{text}");
        let error = for_answer(&schema, true).unwrap().check(&text).unwrap_err().0;
        assert!(error.contains(&format!("`{keyword}` at #/x")), "{error}");
        assert!(for_answer(&schema, false).unwrap().check(&text).is_ok());
    }
}

#[test]
fn the_final_check_reads_older_dialects() {
    let tuple = json!({"items": [{"minimum": 1, "exclusiveMinimum": true}, {"type": "string", "nullable": true}]});
    let schema = for_answer(&tuple, true).unwrap();
    assert!(schema.check("[2,null]").is_ok());
    assert!(schema.check("[1,null]").is_err());
    assert!(schema.check("[2,3]").is_err());
}

#[test]
fn one_account_never_finds_what_another_has_built() {
    let schema = json!({"properties": {"a": {"type": "null"}}});
    let built = [1, 1, 2].map(|key| Schema::for_arguments(&schema, true, Scope([key; 32])).unwrap());
    let [first, again, other] = built.each_ref().map(|schema| schema.fields().as_ptr());
    assert!(first == again && first != other);
}
