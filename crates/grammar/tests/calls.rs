//! Rules for tool calls, their seams, and the matcher.

mod common;

use common::{CONTROL, END, TOKENS, accepts, allowed, for_arguments, json, start, tokenize};
use serde_json::{Value, json};
use tallow_grammar::Rule::{Choice, Json, Lark, Optional, Regex, Repeat, Sequence, TextUntil};
use tallow_grammar::{Compiler, Field, Rule, Scope, Spacing, Text};

const CLOSE: &str = "\n</parameter>";
const PATCH: &str = r#"
start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " /(.+)/ LF line+
line: "+" /(.*)/ LF -> added
%import common.LF
"#;

fn literal(text: &str) -> Rule {
    Rule::Literal(text.into())
}

fn field(schema: Value) -> Field {
    for_arguments(&json!({"properties": {"x": schema}}), false).unwrap().fields()[0].clone()
}

#[test]
fn calls_name_an_offered_tool() {
    let tool = |name: &str, parameters: Value| {
        let arguments = Json(for_arguments(&parameters, false).unwrap(), Spacing::Spaced);
        Sequence(vec![literal(name), literal("\", \"arguments\": "), arguments])
    };
    let tools = Choice(vec![tool("get", json!({})), tool("get_all", json!({"required": ["n"]}))]);
    let call = Sequence(vec![literal("<tool_call>\n{\"name\": \""), tools, literal("}\n</tool_call>")]);
    let calls = Sequence(vec![call.clone(), Repeat(Box::new(Sequence(vec![literal("\n"), call])))]);
    let text =
        |name, arguments| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>");
    assert!(accepts(&calls, &format!("{}\n{}", text("get", "{}"), text("get_all", r#"{"n": 1}"#))));
    assert!(!accepts(&calls, &text("get", r#"{"n": 1}"#)));
    assert!(!accepts(&calls, &text("get_all", "{}")));
    assert!(!accepts(&calls, &text("get_", "{}")));
}

#[test]
fn seams_do_not_trip_the_lexer() {
    assert!(accepts(&Sequence(vec![Choice(vec![literal("get"), literal("get_all")]), literal("_a!")]), "get_a!"));
    assert!(accepts(&Sequence(vec![json(json!({"type": "number"})), literal(CLOSE)]), "12\n</parameter>"));
    assert!(accepts(&Sequence(vec![Optional(Box::new(literal("\n"))), literal(""), literal("\n<")]), "\n<"));
    assert!(accepts(&Sequence(vec![Regex("(?s).+".into()), literal("</a>"), literal("!")]), "x\n</a>!"));
    let until = Sequence(vec![TextUntil("</a>".into()), literal("!")]);
    assert!(accepts(&until, "</a</a>!") && accepts(&until, "</a>!") && !accepts(&until, "</a></a>!"));
    let rest = Sequence(vec![literal("a"), Regex("(?s:.*)".into())]);
    assert!(accepts(&rest, "a") && accepts(&rest, "a\né"));
}

#[test]
fn a_clients_lark_is_followed_by_the_closing_marker() {
    let rule = Sequence(vec![Lark(PATCH.into()), literal(CLOSE)]);
    let patch = "*** Begin Patch\n*** Add File: a.txt\n+hello\n+\n*** End Patch";
    assert!(accepts(&rule, &format!("{patch}{CLOSE}")) && accepts(&rule, &format!("{patch}\n{CLOSE}")));
    assert!(!accepts(&rule, &format!("{}{CLOSE}", patch.replace('+', "-"))));
}

#[test]
fn forced_tokens_stop_short_of_a_merge() {
    let mut matcher = start(&json(json!({"properties": {"name": {"type": "string"}}, "required": ["name"]}))).unwrap();
    // The string's opening quote could be the start of a longer token.
    let forced = matcher.forced();
    assert_eq!(forced, tokenize("{\"name"));
    assert_eq!(matcher.forced(), forced);
    let mut untouched = matcher.clone();
    forced.iter().chain(&tokenize("\":\"x\"}")).for_each(|&token| matcher.accept(token).unwrap());
    assert_eq!((matcher.forced(), allowed(&matcher.mask().unwrap())), (vec![END], vec![END]));
    matcher.accept(END).unwrap();
    assert_eq!(untouched.forced(), forced);

    let mut matcher = start(&Sequence(vec![literal("x\n"), Regex("(?s:.*)".into())])).unwrap();
    assert_eq!(matcher.forced(), tokenize("x"), "the newline could begin `\\n</`");
    assert_eq!(start(&literal("")).unwrap().forced(), [END]);
}

#[test]
fn control_tokens_only_end_a_rule() {
    let mut matcher = start(&Regex("(?s:.*)".into())).unwrap();
    let tokens = allowed(&matcher.mask().unwrap());
    assert!(tokens.contains(&END) && !tokens.contains(&CONTROL));
    assert!(matcher.accept(CONTROL).is_err() && matcher.accept(1 << 20).is_err());
    assert!(start(&literal("a")).unwrap().accept(END).is_err());
    let mut negated = start(&Lark("start: NOT\nNOT: ~\"a\"".into())).unwrap();
    assert!(!allowed(&negated.mask().unwrap()).contains(&CONTROL));
}

#[test]
fn a_tokenizer_that_adds_a_space_forces_none() {
    let compiler = Compiler::new(&TOKENS, &[END], |text| tokenize(&format!(" {text}"))).unwrap();
    assert_eq!(compiler.compile(&literal("ab"), Scope::default()).unwrap().forced(), tokenize("ab"));
}

#[test]
fn raw_arguments_take_their_schemas_type() {
    let shapes = json!({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]});
    let cases = [
        (json!({"type": "string"}), "123", json!("123")),
        (json!({"type": "string"}), "    a\n", json!("    a\n")),
        (shapes, r#"{"b": 1}"#, json!({"b": 1})),
        (json!({"type": "string", "nullable": true}), "null", json!(null)),
        (json!({"type": ["string", "null"]}), "123", json!("123")),
        (json!({"type": ["string", "integer"]}), "1.5", json!("1.5")),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({}), "\"a\"", json!("\"a\"")),
    ];
    for (schema, raw, expected) in cases {
        assert_eq!(field(schema).is_json(raw), !expected.is_string(), "{raw}");
    }
}

#[test]
fn raw_strings_are_held_to_their_schema() {
    let takes = |schema, raw: &str| accepts(&field(schema).text_rule(CLOSE).unwrap(), &format!("{raw}{CLOSE}"));
    assert!(takes(json!({"enum": ["a", "a\"b"]}), "a\"b") && !takes(json!({"enum": ["a"]}), "b"));
    assert!(takes(json!({"pattern": "^a\"+$"}), "a\"") && !takes(json!({"pattern": "^a+$"}), "b"));
    assert!(takes(json!({"maxLength": 3}), "a\nc") && !takes(json!({"maxLength": 3}), "abcd"));
    assert!(!takes(json!({"minLength": 1}), "") && !takes(json!({"minLength": 1}), &format!("a{CLOSE}b")));
    assert_eq!(field(json!({"type": "string", "maxLength": 524288})).text, Text::Any);

    let (integer, string) = (field(json!({"type": "integer"})), field(json!({"type": "string"})));
    assert!(integer.text_rule(CLOSE).is_none() && string.json.is_none());
    assert!(accepts(&Json(integer.json.unwrap(), Spacing::Spaced), "5"));
}

#[test]
fn a_field_may_be_raw_or_json() {
    let cases = [
        (json!({"enum": ["number", "1080p", null, 1080]}), vec!["number", "1080p", "null", "1080"]),
        (json!({"type": ["string", "null"], "format": "date"}), vec!["2024-01-31", "null"]),
        (json!({"type": ["string", "array"]}), vec!["[not JSON", "[1, 2]"]),
    ];
    for (schema, raws) in cases {
        let field = field(schema);
        let as_json = Sequence(vec![Json(field.json.clone().unwrap(), Spacing::Spaced), literal(CLOSE)]);
        let rule = Sequence(vec![Choice(vec![field.text_rule(CLOSE).unwrap(), as_json]), literal("!")]);
        raws.iter().for_each(|raw| assert!(accepts(&rule, &format!("{raw}{CLOSE}!")), "{raw}"));
    }
}

#[test]
fn fields_are_the_union_of_a_tools_shapes() {
    let shape = |name: &str| json!({"properties": {"kind": {"const": name}, name: {}}, "required": ["kind", name]});
    let schema = for_arguments(&json!({"anyOf": [shape("a"), shape("b")]}), true).unwrap();
    let fields: Vec<_> = schema.fields().iter().map(|field| (field.name.as_str(), field.required)).collect();
    assert_eq!(fields, [("kind", true), ("a", false), ("b", false)]);
    assert_eq!(schema.fields()[0].text, Text::OneOf(vec!["a".into(), "b".into()]));
    assert!(schema.other_fields().is_none());
    assert!(for_arguments(&json!({"type": "object"}), true).unwrap().other_fields().is_some());
}
