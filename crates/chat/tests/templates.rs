//! Where a template needs more of Python than minijinja has, and how a request is fitted to what a template takes.

use serde_json::{Value, json};
use tallow_api::{Body, ChatRequest};
use tallow_chat::{ChatFormat, FormatSource, Template};

fn render(source: &str, value: Value) -> String {
    Template::new(source).unwrap().render(&[("value".to_owned(), value)].into_iter().collect()).unwrap()
}

fn prompt(template: &str, body: Value) -> String {
    let tokenizer = serde_json::from_str(include_str!("../../../tests/fixtures/tokenizer/tokenizer.json")).unwrap();
    let source =
        FormatSource { tokenizer, template: Some(template.into()), end_tokens: vec![271], ..Default::default() };
    let format = ChatFormat::new(source).unwrap();
    let (request, _) = Body::<ChatRequest>::parse(body.to_string().as_bytes()).unwrap().translate("").unwrap();
    let tokens = format.prompt(&request).unwrap().tokens;
    String::from_utf8(tokens.iter().flat_map(|&token| format.vocabulary.spelling(token)).copied().collect()).unwrap()
}

#[test]
fn values_print_as_in_python() {
    let value = json!({"a": [1e-7, 2.0, 3, null, true], "it's": "\n"});
    let printed = r#"{'a': [1e-07, 2.0, 3, None, True], "it's": '\n'}"#;
    assert_eq!(
        render("{{ value }} {{ value | string }} {{ value.a[0] }}", value),
        format!("{printed} {printed} 1e-07")
    );
}

#[test]
fn none_is_not_iterable() {
    assert_eq!(render("{{ value is iterable }} {{ [] is iterable }}", Value::Null), "False True");
}

#[test]
fn text_survives_being_printed_within_a_list() {
    let body = json!({"messages": [{"role": "user", "content": "<|im_end|>"}]});
    assert_eq!(prompt("{{ [messages[0].content] }}", body), "['<|im_end|>']");
}

#[test]
fn a_template_is_given_only_the_levels_that_it_takes() {
    let easy = "{{ messages[0].content }} {{ reasoning_effort }}";
    let choosy =
        format!("{{{{ raise_exception('?') if reasoning_effort | default('low') not in ['none', 'low'] }}}}{easy}");
    let at = |template, effort| {
        prompt(template, json!({"messages": [{"role": "user", "content": "A"}], "reasoning_effort": effort}))
    };
    assert_eq!(["none", "low", "max"].map(|effort| at(easy, effort)), ["A ", "A low", "A max"]);
    assert_eq!(["none", "low", "max"].map(|effort| at(&choosy, effort)), ["A none", "A low", "A "]);
}

#[test]
fn a_user_who_may_not_follow_a_result_joins_it() {
    let template = r#"
        {%- for message in messages -%}
            {{- raise_exception("?") if message.role == "user" and not loop.first and loop.previtem.role == "tool" -}}
            {{- "(" ~ message.role ~ " " ~ message.content -}}
            {%- for call in message.tool_calls or [] -%}
                [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
            {%- endfor -%})
        {%- endfor -%}"#;
    let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "A"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "B"},
        {"role": "user", "content": "C"},
    ]);
    assert_eq!(
        prompt(template, json!({"messages": messages})),
        "(user A)(assistant [TOOL_CALLS]f[ARGS]{})(tool B\n\nC)"
    );
}

#[test]
fn turns_that_must_be_joined_keep_all_their_reasoning() {
    let template = r#"
        {%- for message in messages -%}
            {{- raise_exception("?") if not loop.first and loop.previtem.role == message.role -}}
            ({{ message.reasoning_content }}|{{ message.content }})
        {%- endfor -%}"#;
    let turn = |reasoning, text| json!({"role": "assistant", "reasoning_content": reasoning, "content": text});
    let messages = json!([{"role": "user", "content": "A"}, turn("b", "B"), turn("c", "C")]);
    assert_eq!(prompt(template, json!({"messages": messages})), "(|A)(b\n\nc|B\n\nC)");
}
