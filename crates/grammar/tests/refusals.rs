//! Broken schemas are refused by place, and monstrous ones quickly.

mod common;

use common::{accepts, for_answer, json, start, walk};
use serde_json::{Map, Value, json};
use tallow_grammar::{Error, Rule, Spacing};

fn compile(schema: &Value) -> Result<(), Error> {
    start(&Rule::Json(for_answer(schema, true)?, Spacing::Compact)).map(drop)
}

/// Definitions that each refer to the next, down to an integer.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let links = (0..length).map(|i| (i.to_string(), link(json!({"$ref": format!("#/$defs/{}", i + 1)}))));
    let definitions: Map<_, _> = links.chain([(length.to_string(), json!({"type": "integer"}))]).collect();
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

fn wide(keys: usize) -> Value {
    json!({"properties": (0..keys).map(|i| (format!("k{i}"), json!({"type": "null"}))).collect::<Map<_, _>>()})
}

#[test]
fn a_broken_schema_names_its_place() {
    let cases = [
        (json!({"pattern": "(a"}), "/pattern: \"(a\" is not a valid regex"),
        (json!({"$ref": "#/$defs/gone"}), "/$ref"),
        (json!({"$ref": "other.json"}), "/$ref"),
        (json!({"type": "text"}), "/type"),
        (json!({"items": 3}), "/items"),
        (json!({"type": "integer", "minimum": 1.2, "maximum": 1.8}), ": it is unsatisfiable"),
        (json!({"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}), ": it is unsatisfiable"),
        (json!({"type": "string", "pattern": "^abc$", "maxLength": 2}), ": it is unsatisfiable"),
        (json!({"enum": []}), ": it is unsatisfiable"),
        (json!({"type": "array", "items": false, "minItems": 1}), "/items: it is unsatisfiable"),
    ];
    for (inner, expected) in cases {
        let error = compile(&json!({"properties": {"a/b": inner}, "required": ["a/b"]})).unwrap_err().0;
        assert!(error.contains(&format!("#/properties/a~1b{expected}")), "{error}");
    }
}

#[test]
fn endless_recursion_is_unsatisfiable() {
    for schema in [json!({"$ref": "#"}), json!({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})] {
        assert!(compile(&schema).unwrap_err().0.contains("unsatisfiable"));
    }
}

#[test]
fn an_impossible_option_is_not_offered() {
    let rule = json(json!({"properties": {"a": {"enum": []}, "b": {"const": 1}}}));
    assert!(start(&rule).unwrap().accept_bytes(br#"{"a"#).is_err());
    assert!(accepts(&rule, r#"{"b":1}"#));
}

#[test]
fn monstrous_schemas_are_refused() {
    let monsters = [
        chain(60, |next| json!({"allOf": [next, next]})),
        chain(60, |next| json!({"anyOf": [next, next]})),
        chain(60, |next| json!({"not": {"allOf": [next, next]}})),
        chain(5000, |next| json!({"items": next})),
        wide(35_000),
        json!({"description": "a".repeat(2 << 20)}),
        json!({"type": "string", "pattern": "a".repeat(10_000)}),
        json!({"not": {"pattern": r"(?=\p{L}{20})".repeat(500)}}),
    ];
    for (i, schema) in monsters.iter().enumerate() {
        assert!(compile(schema).is_err(), "monster {i}");
    }
}

#[test]
fn large_schemas_fit_the_stack() {
    compile(&chain(2000, |next| json!({"properties": {"a": next}, "required": ["a"]}))).unwrap();
    compile(&chain(2000, |next| next)).unwrap();
    compile(&json!({"items": {"type": "integer"}, "minItems": 1_000_000, "maxItems": u64::MAX})).unwrap();
    assert!(accepts(&json(wide(3000)), r#"{"k7":null,"k2999":null}"#));
}

#[test]
fn a_grammar_that_never_lets_go_is_an_error() {
    let rules = [
        Rule::Lark("start: \"a\" start".into()),
        Rule::Regex("a{1000000000}".into()),
        json(json!({"items": {"const": 1}, "minItems": 10_000_000})),
    ];
    for rule in rules {
        assert!(!matches!(walk(&rule, 0), Ok(Some(_))), "{rule:?}");
    }
}

#[test]
fn a_clients_lark_reaches_nothing_outside_itself() {
    let grammars = [
        "start: <control>",
        "start: <[257]>",
        "start: @lark_grammar",
        "start: r1",
        "start: %json {}",
        "%llguidance {\"no_forcing\": true}\nstart: \"a\"",
        "start[stop=\"b\"]: /a*/",
        "start: (",
        &format!("start: {}\"a\"{}", "(".repeat(5000), ")".repeat(5000)),
        &format!("start: \"a\"{}", " ".repeat(100_000)),
    ];
    for grammar in grammars {
        let rule = Rule::Sequence(vec![Rule::Literal("x".into()), Rule::Lark(grammar.into())]);
        assert!(start(&rule).is_err(), "{grammar}");
    }
    assert!(accepts(&Rule::Lark("start: \"<a>\" /@=/ // <b>".into()), "<a>@="));
    assert!(start(&Rule::Regex("a)|(b".into())).is_err());
}

#[test]
fn a_long_chain_of_lark_rules_fits_the_stack() {
    let links: String = (0..4500).map(|i| format!("a{i}:a{}\n", i + 1)).collect();
    assert!(accepts(&Rule::Lark(format!("start: a0\n{links}a4500: \"x\"")), "x"));
}
