//! However a turn is cut into tokens, the grammar lets it through and its events are the same.

mod common;

use common::{arguments, built_in, model, request, turns};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tallow_api::{Body, ChatRequest};
use tallow_chat::{
    ChatFormat, Effort, Event, Finish, Input, OutputFormat, Request, Scope, Syntax, Tool, ToolChoice, Turn,
};

fn allows(mask: &tallow_sampler::Mask, token: u32) -> bool {
    mask.0[token as usize / 32] >> (token % 32) & 1 == 1
}

/// Writes `text` in random tokens that the guide allows, if `is_guided`, and ends the turn with `end`.
fn say(model: &ChatFormat, request: &Request, text: &str, end: Finish, is_guided: bool, seed: u64) -> (Turn, Event) {
    let prompt = model.prompt(request).unwrap();
    let (mut answer, guide) =
        model.listen(request, model.shape(request, Scope::default()).unwrap(), &prompt, 100_000).unwrap();
    let (mut guide, mut rng) = (guide.filter(|_| is_guided), ChaCha8Rng::seed_from_u64(seed));
    let (spelling, last) = (|token| model.vocabulary.spelling(token), model.vocabulary.end_tokens[0]);
    let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
    while tokens.last() != Some(&last) && (!rest.is_empty() || end == Finish::EndOfTurn) {
        let guidance = guide.as_mut().map(|guide| guide.advance(tokens.last().copied()).unwrap()).unwrap_or_default();
        let allows = |token| guidance.mask.as_ref().is_none_or(|mask| allows(mask, token));
        let forced: Vec<_> = guidance
            .forced
            .iter()
            .filter(|&&token| token != last)
            .flat_map(|&token| spelling(token))
            .copied()
            .collect();
        rest = rest.strip_prefix(&forced[..]).unwrap_or_else(|| panic!("{} was forced", forced.escape_ascii()));
        tokens.extend(&guidance.forced);
        if tokens.last() != Some(&last) {
            let fits = |&token: &u32| if token == last { rest.is_empty() } else { rest.starts_with(spelling(token)) };
            let choices: Vec<_> =
                (0..model.vocabulary.size() as u32).filter(fits).filter(|&token| allows(token)).collect();
            let token =
                *choices.choose(&mut rng).unwrap_or_else(|| panic!("the grammar refuses {}", rest.escape_ascii()));
            rest = rest.get(spelling(token).len()..).unwrap_or_default();
            tokens.push(token);
        }
    }
    assert!(rest.is_empty(), "the turn ended before {}", rest.escape_ascii());
    let mut turn = Turn::default();
    for (count, &token) in (1..).zip(&tokens) {
        for event in answer.push(token, None, (count == tokens.len()).then(|| end.clone())) {
            turn.record(&event);
            if event.is_last() {
                return (turn, event);
            }
        }
    }
    panic!("there was no last event");
}

fn heard(dialect: &str, opening: &str, request: &Request, text: &str, end: Finish, is_guided: bool) -> Value {
    heard_from(&model(dialect, opening, text), request, text, end, is_guided)
}

/// The reasoning, text, calls and finish of a turn, which must be the same for every seed.
fn heard_from(model: &ChatFormat, request: &Request, text: &str, end: Finish, is_guided: bool) -> Value {
    let outcome = |seed| {
        let (turn, last) = say(model, request, text, end.clone(), is_guided, seed);
        let calls = turn.calls.iter().map(|call| match &call.input {
            Input::Json(json) => json!([call.name.to_string(), serde_json::from_str::<Value>(json).unwrap()]),
            Input::Text(text) => json!([call.name.to_string(), text]),
        });
        let last = match last {
            Event::Finished { reason, .. } => format!("{reason:?}"),
            other => format!("{other:?}"),
        };
        json!([turn.reasoning, turn.text, calls.collect::<Value>(), last])
    };
    let first = outcome(0);
    (1..20).for_each(|seed| assert_eq!(outcome(seed), first, "{}, seed {seed}", model.dialect()));
    first
}

#[test]
fn every_dialect_carries_awkward_strings() {
    for (dialect, opening, turn) in turns() {
        for is_guided in [false, true] {
            let expected = json!(["Hm.", "OK.", [["edit", arguments()], ["edit_all", {}]], "ToolCalls"]);
            assert_eq!(heard(dialect, opening, &request(), &turn, Finish::EndOfTurn, is_guided), expected, "{dialect}");
        }
    }
}

#[test]
fn turns_that_the_reference_encoders_wrote_are_read_back() {
    let turns: Value = serde_json::from_str(include_str!("../../../tests/fixtures/prompts/turns.json")).unwrap();
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": turns["tools"]}).to_string();
    let (request, _) = Body::<ChatRequest>::parse(body.as_bytes()).unwrap().translate("").unwrap();
    let expected = json!(["Hm.", "OK.", [["grep", turns["arguments"]], ["now", {}]], "ToolCalls"]);
    for (family, dialect) in [("deepseek_v4", "deepseek-v4"), ("inkling_mm_model", "inkling"), ("kimi_k3", "kimi-k3")] {
        let (model, turn) = (built_in(family), turns[family].as_str().unwrap());
        assert_eq!(model.dialect(), dialect);
        assert_eq!(heard_from(&model, &request, turn, Finish::EndOfTurn, false), expected, "{family}");
        // The grammar ends a turn as soon as its calls are closed.
        let turn = turn.trim_end_matches("<|close|>message<|sep|>");
        assert_eq!(heard_from(&model, &request, turn, Finish::EndOfTurn, true), expected, "{family}");
    }
}

#[test]
fn calls_are_forbidden_by_their_token_or_else_the_tools_are_withdrawn() {
    let (barred, toolless) =
        (Request { tool_choice: ToolChoice::None, ..request() }, Request { tools: vec![], ..request() });
    let families = [
        ("deepseek_v4", Some("｜DSML｜")),
        ("inkling_mm_model", Some("<|content_invoke_tool_json|>")),
        ("kimi_k3", None),
    ];
    for (family, spelling) in families {
        let (model, effort) = (built_in(family), Some(Effort::None));
        let [barred, toolless] = [&barred, &toolless].map(|request| Request { effort, ..request.clone() });
        let prompt = model.prompt(&barred).unwrap();
        assert_eq!(prompt.tokens == model.prompt(&toolless).unwrap().tokens, spelling.is_none(), "{family}");
        let guide = model.listen(&barred, model.shape(&barred, Scope::default()).unwrap(), &prompt, 99).unwrap().1;
        let mask = guide.and_then(|mut guide| guide.advance(None).unwrap().mask);
        let is_banned = |token: &u32| mask.as_ref().is_some_and(|mask| !allows(mask, *token));
        let banned = Vec::from_iter((0..model.vocabulary.size() as u32).filter(is_banned));
        assert_eq!(banned, Vec::from_iter(spelling.map(|text| model.vocabulary.id(text).unwrap())), "{family}");
    }
}

#[test]
fn a_forced_call_follows_inklings_preface() {
    let request = Request { tool_choice: ToolChoice::Required, ..request() };
    let text = r#"edit_all<|content_invoke_tool_json|>{"name":"edit_all","args":{}}<|end_message|>"#;
    let heard = heard_from(&built_in("inkling_mm_model"), &request, text, Finish::EndOfTurn, true);
    assert_eq!(heard, json!(["", "", [["edit_all", {}]], "ToolCalls"]));
}

#[test]
#[should_panic(expected = "tool_calls>")]
fn deepseek_is_not_let_misspell_its_opener() {
    heard_from(&built_in("deepseek_v4"), &request(), "</think><｜DSML｜toolcalls>\n", Finish::Length, true);
}

fn hermes(request: &Request, text: &str) -> Value {
    heard("hermes", "", request, text, Finish::EndOfTurn, true)
}

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn a_call_without_a_marker_counts_only_at_the_start() {
    let (call, llama) = (r#"{"name": "edit_all", "parameters": {}}"#, |text| {
        heard("llama", "", &request(), text, Finish::EndOfTurn, true)
    });
    assert_eq!(llama(call), json!(["", "", [["edit_all", {}]], "ToolCalls"]));
    let forgetful = "<think>Hm</think>\n{\"name\": \"edit_all\", \"arguments\": {}}\n</tool_call>";
    assert_eq!(hermes(&request(), forgetful), json!(["Hm", "", [["edit_all", {}]], "ToolCalls"]));
    for text in [r#"Like {"name": "edit_all", "parameters": {}}"#, r#"{"name": "edit", "age": 3}"#] {
        assert_eq!(llama(text), json!(["", text, [], "EndOfTurn"]));
    }
}

#[test]
fn free_form_tools_get_their_text() {
    let text =
        call("note", r#"{"input": "a\n"}"#) + "\n<tool_call>\n{\"name\": \"patch\", \"arguments\": BEGIN\n+\"x\"\nEND";
    assert_eq!(
        hermes(&request(), &text),
        json!(["", "", [["note", "a\n"], ["patch", "BEGIN\n+\"x\"\nEND"]], "ToolCalls"])
    );
}

#[test]
fn bare_input_is_told_from_a_name_that_nothing_closes() {
    let heard = heard("glm", "", &request(), "<tool_call>patch\nBEGIN\n+x\nEND", Finish::EndOfTurn, true);
    assert_eq!(heard, json!(["", "", [["patch", "BEGIN\n+x\nEND"]], "ToolCalls"]));
}

/// The arguments that a tool with this schema gets from tagged values.
fn tagged(schema: Value, values: &[(&str, &str)]) -> Value {
    let tool = Tool {
        name: "f".to_owned().into(),
        description: None,
        syntax: Syntax::Json { schema: Some(schema), strict: true },
    };
    let values: String =
        values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    let text = format!("<tool_call>\n<function=f>\n{values}</function>\n</tool_call>");
    heard("qwen-xml", "", &Request { tools: vec![tool], ..request() }, &text, Finish::EndOfTurn, true)[2][0][1].clone()
}

#[test]
fn tagged_values_follow_the_schema_under_any_key() {
    let open = json!({"properties": {"limit": {"type": "integer"}}, "additionalProperties": {"type": "string"}});
    assert_eq!(
        tagged(open, &[("limit", "3"), ("limit2", "8080"), ("l", "[]")]),
        json!({"limit": 3, "limit2": "8080", "l": "[]"})
    );
    let either = json!({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]});
    let arguments = tagged(json!({"properties": {"a": either, "b": either}}), &[("a", r#"["x"]"#), ("b", "[1, 2]")]);
    assert_eq!(arguments, json!({"a": ["x"], "b": "[1, 2]"}));
}

#[test]
#[should_panic(expected = "the grammar refuses")]
fn a_listed_key_cannot_pass_for_another() {
    tagged(json!({"properties": {"limit": {"type": "integer"}}, "additionalProperties": true}), &[("limit", "ten")]);
}

#[test]
fn half_a_call_is_never_handed_over() {
    let whole = call("edit_all", "{}");
    for half in ["{\"name\": \"edit\", \"arguments\": {\"id\": \"1\"}", "{\"name\": \"patch\", \"arguments\": BEGIN\n"]
    {
        let heard = heard("hermes", "", &request(), &format!("{whole}\n<tool_call>\n{half}"), Finish::Length, false);
        assert_eq!(heard, json!(["", "", [["edit_all", {}]], "Length"]));
    }
}

#[test]
fn a_call_that_breaks_its_schema_fails() {
    let heard = hermes(&request(), &call("once", r#"{"ids": [1, 1]}"#));
    assert!(
        heard[2] == json!([]) && ["Misfit", "uniqueItems"].iter().all(|word| heard[3].to_string().contains(word)),
        "{heard}"
    );
}

#[test]
fn a_call_that_ends_the_reasoning_is_recovered_and_a_mention_is_not() {
    let (whole, request) = (call("edit_all", "{}"), request());
    assert_eq!(
        hermes(&request, &format!("<think>So: {whole}\n{whole}\n</think>\n"))[2],
        json!([["edit_all", {}], ["edit_all", {}]])
    );
    for text in [format!("{whole}, say</think>"), format!("{whole}</think>No."), call("other", "{}") + "</think>"] {
        assert_eq!(hermes(&request, &format!("<think>{text}"))[2], json!([]));
    }
}

#[test]
fn a_mention_of_a_call_may_have_any_character_for_its_arguments() {
    let mention = "[TOOL_CALLS]edit_all[CALL_ID]123456789[ARGS]é{}";
    let turn = heard("mistral-ids", "", &request(), &format!("[THINK]{mention}[/THINK]"), Finish::EndOfTurn, true);
    assert_eq!(turn, json!([mention, "", [], "EndOfTurn"]));
}

#[test]
fn stop_strings_apply_to_free_text_alone() {
    let request = Request { stop: vec!["\n\n".into(), "</think>\n\nA long one".into(), "12".into()], ..request() };
    assert_eq!(
        hermes(&request, "<think>A\n\nB</think>\n\nA long\n\nC"),
        json!(["A\n\nB", "A long", [], r#"StopString("\n\n")"#])
    );
    assert_eq!(hermes(&request, &call("edit", r#"{"id": "123"}"#))[2], json!([["edit", {"id": "123"}]]));
    assert_eq!(hermes(&Request { format: OutputFormat::JsonObject, ..request }, r#"{"a":123}"#)[1], r#"{"a":123}"#);
}

#[test]
fn the_prompt_decides_where_the_turn_starts() {
    let plain = Request { tools: Vec::new(), ..request() };
    let after = |opening, text| heard("hermes", opening, &plain, text, Finish::EndOfTurn, true);
    assert_eq!(after("<think>\n", "A</think>B"), json!(["A", "B", [], "EndOfTurn"]));
    assert_eq!(after("<think></think>\n", "A</think>B"), json!(["", "A</think>B", [], "EndOfTurn"]));
    assert_eq!(after("", " A <think> <tool_call> \n"), json!(["", " A <think> <tool_call> \n", [], "EndOfTurn"]));
    assert_eq!(after("", " <thin"), json!(["", " <thin", [], "EndOfTurn"]));
}

#[test]
fn with_tools_and_a_schema_either_may_come() {
    let request = Request { format: OutputFormat::JsonObject, ..request() };
    assert_eq!(hermes(&request, &call("edit_all", "{}")), json!(["", "", [["edit_all", {}]], "ToolCalls"]));
    assert_eq!(hermes(&request, r#"{"a":"<tool_call>"}"#), json!(["", r#"{"a":"<tool_call>"}"#, [], "EndOfTurn"]));
    let framed =
        |dialect, opening, request: &Request, text| heard(dialect, opening, request, text, Finish::EndOfTurn, true);
    assert_eq!(
        framed("llama", "", &request, r#"{"name": "edit_all", "parameters": {}}"#)[2],
        json!([["edit_all", {}]])
    );
    assert_eq!(framed("llama", "", &request, r#"{"name":"edit_all"}"#)[1], r#"{"name":"edit_all"}"#);
    assert_eq!(framed("inkling", "<|message_model|>", &request, "<|content_text|>{}")[1], "{}");
    assert_eq!(framed("kimi-k3", "<|open|>think<|sep|>", &request, "{}")[1], "{}");
    let forced = Request { tool_choice: ToolChoice::Named("edit_all".into()), ..request };
    let text = "<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"edit_all\" index=\"1\"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>";
    assert_eq!(framed("kimi-k3", "<|open|>response<|sep|>", &forced, text)[2], json!([["edit_all", {}]]));
}

#[test]
fn patterns_that_only_the_final_check_compiles_count_against_the_tools() {
    let tool = |index: usize| {
        let patterns: Vec<_> =
            (0..4).map(|other| json!({"pattern": format!(r"{index} {other} \w{{20000}}")})).collect();
        let syntax = Syntax::Json { schema: Some(json!({"not": {"anyOf": patterns}})), strict: true };
        Tool { name: format!("f{index}").into(), description: None, syntax }
    };
    let request = Request { tools: (0..1000).map(tool).collect(), ..request() };
    assert!(
        model("hermes", "", "")
            .shape(&request, Scope::default())
            .err()
            .unwrap()
            .message
            .contains("too complex together")
    );
}
