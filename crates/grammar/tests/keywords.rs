//! What the grammar alone lets through, keyword by keyword.

mod common;

use common::{accepts, for_answer, json};
use serde_json::{Value, json};
use tallow_grammar::{Rule, Spacing};

#[track_caller]
fn holds(schema: Value, good: &[&str], bad: &[&str]) {
    rule_holds(&json(schema), good, bad);
}

#[track_caller]
fn rule_holds(rule: &Rule, good: &[&str], bad: &[&str]) {
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts {
            assert_eq!(accepts(rule, text), expected, "{text}");
        }
    }
}

#[test]
fn objects_have_their_listed_keys_in_order() {
    holds(
        json!({"properties": {"b": {"type": "integer"}, "ä": {"enum": ["ไทย", 1.0]}}, "required": ["ä", "z"]}),
        &[r#"{"b":1,"ä":"ไทย","z":[]}"#, r#"{"ä":1,"z":null}"#],
        &[r#"{"ä":1,"b":1,"z":1}"#, r#"{"ä":1}"#, r#"{"ä":1,"z":1,"y":1}"#, r#"{"ä": 1,"z":1}"#, "1"],
    );
}

#[test]
fn other_keys_cannot_pose_as_listed_ones() {
    let integer = json!({"type": "integer"});
    holds(
        json!({"properties": {"a": integer}, "patternProperties": {"^x": integer}, "additionalProperties": {"type": "null"}}),
        &[r#"{"a":1,"b":null,"xy":2}"#, r#"{"ab":null}"#, "{}"],
        &[r#"{"a":null}"#, r#"{"\u0061":null}"#, r#"{"xy":null}"#, r#"{"b":1}"#],
    );
    holds(json!({"type": "object", "propertyNames": {"enum": ["a", "b"]}}), &[r#"{"b":1,"a":2}"#], &[r#"{"c":1}"#]);
}

#[test]
fn listed_keys_are_held_to_property_names() {
    let schema = json!({"properties": {"a": {}, "long": {}}, "propertyNames": {"maxLength": 2}});
    holds(schema, &[r#"{"a":1}"#], &[r#"{"long":1}"#]);
    let impossible = for_answer(&json!({"required": ["b"], "propertyNames": {"enum": ["a"]}}), true);
    assert!(impossible.unwrap_err().0.contains("unsatisfiable"));
}

#[test]
fn members_are_counted() {
    holds(
        json!({"properties": {"a": {}, "b": {}, "c": {}, "d": {}}, "minProperties": 2, "maxProperties": 3}),
        &[r#"{"a":1,"d":1}"#, r#"{"b":1,"c":1,"d":1}"#],
        &["{}", r#"{"c":1}"#, r#"{"a":1,"b":1,"c":1,"d":1}"#],
    );
    holds(json!({"type": "object", "minProperties": 2}), &[r#"{"a":1,"b":1}"#], &[r#"{"a":1}"#]);
}

#[test]
fn arrays_and_tuples() {
    let (good, bad) = ([r#"["a",1]"#, r#"["a",1,2]"#], [r#"["a"]"#, "[1,1]", r#"["a",1,2,3]"#, r#"["a","b"]"#]);
    let (first, rest) = (json!([{"type": "string"}]), json!({"type": "integer"}));
    holds(json!({"prefixItems": first, "items": rest, "minItems": 2, "maxItems": 3}), &good, &bad);
    holds(json!({"items": first, "additionalItems": rest, "minItems": 2, "maxItems": 3}), &good, &bad);
    holds(json!({"items": false}), &["[]"], &["[1]"]);
    holds(json!({"const": [1, {"a": "b"}]}), &[r#"[1,{"a":"b"}]"#], &["[1]"]);
}

#[test]
fn ranges_are_exact() {
    let bounds = [-100.0, -12.5, -1.0, -0.05, 0.0, 0.001, 0.5, 1.0, 9.99, 99.0];
    let numbers = [
        "-101", "-100", "-12.51", "-12.50", "-1", "-0.05", "-0.049", "0", "0.0", "0.001", "0.5", "1", "1.01", "9.99",
        "10", "99", "100",
    ];
    type Comparison = fn(&f64, &f64) -> bool;
    let keywords: [(_, Comparison); 4] =
        [("minimum", f64::ge), ("exclusiveMinimum", f64::gt), ("maximum", f64::le), ("exclusiveMaximum", f64::lt)];
    for (keyword, compare) in keywords {
        for bound in bounds {
            let rule = json(json!({"type": "number", keyword: bound}));
            for number in numbers {
                assert_eq!(
                    accepts(&rule, number),
                    compare(&number.parse().unwrap(), &bound),
                    "{number}, {keyword} {bound}"
                );
            }
        }
    }
    holds(json!({"type": "number", "minimum": 0}), &["1e-5"], &["-1e-5", "-0"]);
    holds(json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true}), &["2"], &["1", "2.5"]);
    holds(json!({"type": "integer", "maximum": 9007199254740991u64}), &["9007199254740991"], &["9007199254740992"]);
}

#[test]
fn large_steps_cost_little_and_never_strand_an_answer() {
    holds(json!({"type": "number", "multipleOf": 1_000_000}), &["0", "-3000000"], &["300000", "1000000.5"]);
    let days = json!({"type": "integer", "multipleOf": 86400, "exclusiveMinimum": 0, "maximum": 604800});
    holds(days, &["86400", "604800"], &["0", "86500", "691200"]);
    let two = json!({"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]});
    for mut schema in
        [json!({"multipleOf": 1_048_576}), json!({"multipleOf": 999_999_937}), json!({"multipleOf": 9876.543}), two]
    {
        schema["type"] = "number".into();
        assert!(common::walk(&json(schema), 0).unwrap().is_some());
    }
}

#[test]
fn multiples() {
    holds(json!({"type": "integer", "multipleOf": 7, "maximum": 70}), &["-14", "0", "70"], &["8", "77"]);
    holds(json!({"type": "number", "multipleOf": 0.25}), &["1.75", "2", "-0.5"], &["1.3"]);
    holds(json!({"type": "number", "multipleOf": 1.5}), &["4.5", "3"], &["2"]);
    holds(json!({"type": "number", "multipleOf": 0.01, "minimum": 0}), &["19.99", "1.5", "3"], &["0.001", "-1"]);
}

#[test]
fn digits_and_whitespace_cannot_run_on() {
    let long = "1".repeat(21);
    let bad = [&long, &format!("0.{long}"), "1e100", " 1", "[ ]", "1\n"];
    holds(json!({}), &[&long[2..], "-1.5e-10", &format!("\"{long}\"")], &bad);
    holds(json!({"type": "number", "minimum": 2.5}), &["2.51"], &bad);
    holds(json!({"type": "number", "multipleOf": 0.5}), &["2.5"], &[&long, &format!("1.{}", "0".repeat(21))]);
}

#[test]
fn strings() {
    let string = |mut schema: Value| {
        schema["type"] = "string".into();
        schema
    };
    holds(
        string(json!({"minLength": 2, "maxLength": 3})),
        &[r#""é\n""#, r#""\ud83d\ude00ab""#],
        &[r#""é""#, r#""abcd""#],
    );
    holds(string(json!({})), &[r#""\u00E9\/""#], &[r#""\ud83d""#, "\"\n\"", r#""\U00e9""#]);
    holds(string(json!({"pattern": r"\d/"})), &[r#""a\"1/b""#], &[r#""a/""#, r#""٣/""#]);
    holds(string(json!({"pattern": r#"^$|(^a["\s]+$)"#})), &[r#""""#, r#""a\"\n ""#], &[r#""b""#, r#""a"""#]);
    holds(string(json!({"pattern": "^a+$", "maxLength": 2})), &[r#""aa""#], &[r#""aaa""#]);
    holds(string(json!({"pattern": r"^(?!a)(?=.*[)|])..$"})), &[r#""b)""#], &[r#""a)""#, r#""bb""#]);
    holds(string(json!({"format": "date"})), &[r#""2024-02-29""#], &[r#""2023-02-29""#, r#""1900-02-29""#]);
    holds(string(json!({"format": "email"})), &[r#""mary.j.van.dyke+x@my--site.example.com""#], &[r#""a@b""#]);
    holds(string(json!({"maxLength": 524288})), &[r#""abc""#], &["1"]);
    holds(
        json!({"enum": ["a", "bb", 3, "\x7f"], "type": "string", "maxLength": 1}),
        &[r#""a""#, "\"\x7f\""],
        &[r#""bb""#, "3"],
    );
}

#[test]
fn patterns_may_take_the_liberties_of_browsers_and_python() {
    let cases =
        [(r"^[\w-.]+$", "a-."), (r"^{a}$", "{a}"), (r"^a{,2}\Z", "aa"), (r"^\<\é[\>]$", "<é>"), (r"\bab\b", "ab")];
    for (pattern, text) in cases {
        let (schema, text) = (json!({"type": "string", "pattern": pattern}), json!(text).to_string());
        for_answer(&schema, true).unwrap().check(&text).unwrap();
        holds(schema, &[&text], &[r#""!""#]);
    }
}

#[test]
fn references_recurse_and_keep_their_siblings() {
    let node = json!({"properties": {"next": {"$ref": "#/definitions/a%20b", "nullable": true}}, "required": ["next"]});
    holds(
        json!({"$ref": "#/definitions/a%20b", "properties": {"id": {"const": 1}}, "required": ["id"], "definitions": {"a b": node}}),
        &[r#"{"next":{"next":null},"id":1}"#],
        &[r#"{"next":null}"#, r#"{"next":{},"id":1}"#],
    );
    let definitions = json!({"a": {"$id": "item.json", "type": "integer"}, "b": {"$anchor": "top", "maximum": 5}});
    holds(
        json!({"$id": "http://example.com/root.json", "allOf": [{"$ref": "item.json"}, {"$ref": "#top"}], "$defs": definitions}),
        &["5"],
        &["6"],
    );
}

#[test]
fn choices_are_distributed_over_their_siblings() {
    holds(
        json!({"properties": {"a": {"type": "integer"}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        &[r#"{"a":1}"#, r#"{"b":1}"#],
        &["{}", r#"{"a":1,"b":1}"#, r#"{"a":"x"}"#],
    );
    holds(
        json!({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 5}, {"type": "null"}]}),
        &["1", "5"],
        &["3", "null"],
    );
}

#[test]
fn a_key_brings_its_dependents() {
    let schema = json!({"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}});
    holds(schema, &["{}", r#"{"b":1}"#, r#"{"a":1,"b":1}"#], &[r#"{"a":1}"#]);
}

#[test]
fn leniencies() {
    let lenient = |schema| Rule::Json(for_answer(&schema, false).unwrap(), Spacing::Compact);
    rule_holds(&lenient(json!({"$ref": "#/$defs/gone"})), &[r#"{"a":1}"#], &["1"]);
    rule_holds(&lenient(json!({"allOf": [{"type": "string"}, {"type": "integer"}]})), &["1"], &[r#""a""#]);
    rule_holds(&lenient(json!({"allOf": [{"type": "integer", "minimum": 9}, {"maximum": 5}]})), &["1"], &["9", "null"]);
    let member = |name: &str, kind| json!({"properties": {name: {"type": kind}}, "required": [name], "additionalProperties": false});
    rule_holds(
        &lenient(json!({"allOf": [member("a", "string"), member("a", "null")]})),
        &[r#"{"a":null}"#],
        &[r#"{"a":""}"#],
    );
    rule_holds(
        &lenient(json!({"allOf": [member("a", "null"), member("b", "null")]})),
        &[r#"{"a":null,"b":null}"#],
        &["{}"],
    );
}

#[test]
fn spacing_is_exact() {
    let schema = for_answer(&json!({"type": "object"}), true).unwrap();
    rule_holds(&Rule::Json(schema, Spacing::Spaced), &[r#"{"a": [1, 2], "b": {}}"#], &[r#"{"a":1}"#, r#"{"a":  1}"#]);
}
