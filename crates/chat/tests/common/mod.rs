//! Models and turns in every dialect, which the fuzzer starts from too.

use std::collections::HashMap;

use serde_json::{Value, json};
use tallow_chat::{ChatFormat, FormatSource, Message, Request, Syntax, Tool, tokenizer_from_tiktoken};

pub const END: u32 = 271;
pub const LONGEST_TOKEN: usize = 7;
/// Indented, with a last newline, quotes, a backslash, markup and Thai.
const AWKWARD: &str = "    if a < \"}\\\":\n\t</tool_call> ไทย\n";

/// A model whose vocabulary has every short run of `text`'s bytes as a token.
pub fn model(dialect: &str, opening: &str, text: &str) -> ChatFormat {
    let source = |tokenizer| FormatSource {
        tokenizer,
        template: Some(format!(
            "{{# </think> [/THINK] <|end_message|> <|close|>think<|sep|> #}}{{{{ messages[-1].content }}}}{opening}"
        )),
        end_tokens: vec![END],
        dialect: Some(dialect.into()),
        ..FormatSource::default()
    };
    let mut tokenizer: Value =
        serde_json::from_str(include_str!("../../../../tests/fixtures/tokenizer/tokenizer.json")).unwrap();
    let bytes = ChatFormat::new(source(tokenizer.clone())).unwrap();
    let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let spelling = |id: &Value| bytes.vocabulary.spelling(id.as_u64().unwrap() as u32).to_vec();
    let letters: HashMap<_, _> = vocab.iter().map(|(letter, id)| (spelling(id), letter.clone())).collect();
    for (id, control) in (269..).zip(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]) {
        vocab.insert(control.into(), id.into());
    }
    for run in (2..=LONGEST_TOKEN).flat_map(|len| text.as_bytes().windows(len)) {
        let id = vocab.len();
        vocab.entry(run.iter().map(|&byte| &*letters[&vec![byte]]).collect::<String>()).or_insert(id.into());
    }
    ChatFormat::new(source(tokenizer)).unwrap()
}

/// A family's built-in format, over a vocabulary in which its markers are tokens.
pub fn built_in(model_type: &str) -> ChatFormat {
    let file = |name| std::fs::read_to_string(format!("../../tests/fixtures/prompts/{model_type}/{name}"));
    let config = file("tokenizer_config.json").map(|text| serde_json::from_str(&text).unwrap()).unwrap_or_default();
    let tokenizer = match file("tiktoken.model") {
        Ok(ranks) => tokenizer_from_tiktoken(&ranks, &config).unwrap(),
        Err(_) => serde_json::from_str(&file("tokenizer.json").unwrap()).unwrap(),
    };
    ChatFormat::new(FormatSource { tokenizer, config, model_type: model_type.into(), ..FormatSource::default() })
        .unwrap()
}

pub fn request() -> Request {
    let tool = |name: &str, syntax| Tool { name: name.to_owned().into(), description: None, syntax };
    let object =
        |properties| Syntax::Json { schema: Some(json!({"type": "object", "properties": properties})), strict: true };
    let shape = |key: &str| json!({"type": "object", "properties": {key: {"type": "string"}}, "required": [key]});
    let edit = json!({"code": {"type": "string"}, "id": {"type": "string"}, "at": {"anyOf": [shape("x"), shape("y")]}});
    let tools = vec![
        tool("edit", object(edit)),
        tool("edit_all", object(json!({}))),
        tool("note", Syntax::Text),
        tool("patch", Syntax::Lark("start: \"BEGIN\\n\" line+ \"END\"\nline: /[+-].*\\n/".into())),
        tool("once", object(json!({"ids": {"type": "array", "uniqueItems": true}}))),
    ];
    Request { messages: vec![Message::User("Hi".into())], tools, ..Request::default() }
}

/// Reasoning, text and two calls, as each family's own template writes them. `CODE` is raw, and `JSON` all three arguments.
const TURNS: [(&str, &str, &str); 13] = [
    (
        "hermes",
        "",
        "<think>\nHm.\n</think>\n\nOK.\n<tool_call>\n{\"name\": \"edit\", \"arguments\": JSON}\n</tool_call>\n<tool_call>\n{\"name\": \"edit_all\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        "granite",
        "<think>",
        "Hm.</think>OK.<|tool_call|>[{\"name\": \"edit\", \"arguments\": JSON}, {\"name\": \"edit_all\", \"arguments\": {}}]",
    ),
    (
        "qwen-xml",
        "<think>\n",
        "Hm.\n</think>\n\nOK.\n\n<tool_call>\n<function=edit>\n<parameter=code>\nCODE\n</parameter>\n<parameter=id>\n123\n</parameter>\n<parameter=at>\n{\"y\": \"1\"}\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=edit_all>\n</function>\n</tool_call>",
    ),
    (
        "glm",
        "<think>",
        "Hm.</think>OK.<tool_call>edit<arg_key>code</arg_key><arg_value>CODE</arg_value><arg_key>id</arg_key><arg_value>123</arg_value><arg_key>at</arg_key><arg_value>{\"y\": \"1\"}</arg_value></tool_call><tool_call>edit_all</tool_call>",
    ),
    (
        "glm-lines",
        "",
        "\n<think>Hm.</think>\nOK.\n<tool_call>edit\n<arg_key>code</arg_key>\n<arg_value>CODE</arg_value>\n<arg_key>id</arg_key>\n<arg_value>123</arg_value>\n<arg_key>at</arg_key>\n<arg_value>{\"y\": \"1\"}</arg_value>\n</tool_call>\n<tool_call>edit_all\n</tool_call>",
    ),
    ("mistral", "", "[THINK]Hm.[/THINK]OK.[TOOL_CALLS]edit[ARGS]JSON[TOOL_CALLS]edit_all[ARGS]{}"),
    (
        "mistral-ids",
        "",
        "[THINK]Hm.[/THINK]OK.[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]JSON[TOOL_CALLS]edit_all[CALL_ID]123456789[ARGS]{}",
    ),
    (
        "mistral-list",
        "<think>",
        "Hm.</think>OK.[TOOL_CALLS][{\"name\": \"edit\", \"arguments\": JSON}, {\"name\": \"edit_all\", \"arguments\": {}}]",
    ),
    (
        "deepseek-v3",
        "<think>",
        "Hm.</think>OK.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>edit<｜tool▁sep｜>JSON<｜tool▁call▁end｜><｜tool▁call▁begin｜>edit_all<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek-v4",
        "<think>",
        "Hm.</think>OK.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"edit\">\n<｜DSML｜parameter name=\"code\" string=\"true\">CODE</｜DSML｜parameter>\n<｜DSML｜parameter name=\"id\" string=\"true\">123</｜DSML｜parameter>\n<｜DSML｜parameter name=\"at\" string=\"false\">{\"y\": \"1\"}</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"edit_all\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    (
        "minimax",
        "<think>\n",
        "Hm.\n</think>\n\nOK.\n<minimax:tool_call>\n<invoke name=\"edit\">\n<parameter name=\"code\">CODE</parameter>\n<parameter name=\"id\">123</parameter>\n<parameter name=\"at\">{\"y\": \"1\"}</parameter>\n</invoke>\n<invoke name=\"edit_all\">\n</invoke>\n</minimax:tool_call>",
    ),
    (
        "kimi-k3",
        "<|open|>think<|sep|>",
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>OK.<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"edit\" index=\"1\"<|sep|><|open|>argument key=\"code\" type=\"string\"<|sep|>CODE<|close|>argument<|sep|><|open|>argument key=\"id\" type=\"string\"<|sep|>123<|close|>argument<|sep|><|open|>argument key=\"at\" type=\"object\"<|sep|>{\"y\": \"1\"}<|close|>argument<|sep|><|close|>call<|sep|><|open|>call tool=\"edit_all\" index=\"2\"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    (
        "inkling",
        "<|message_model|>",
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>OK.<|end_message|><|message_model|>edit<|content_invoke_tool_json|>{\"name\":\"edit\",\"args\":COMPACT}<|end_message|><|message_model|>edit_all<|content_invoke_tool_json|>{\"name\":\"edit_all\",\"args\":{}}<|end_message|>",
    ),
];

pub fn arguments() -> Value {
    json!({"at": {"y": "1"}, "code": AWKWARD, "id": "123"})
}

/// Each dialect, the end of its prompt, and its turn with [`arguments`] filled in.
pub fn turns() -> [(&'static str, &'static str, String); TURNS.len()] {
    let spaced = format!(r#"{{"code": {}, "id": "123", "at": {{"y": "1"}}}}"#, json!(AWKWARD));
    TURNS.map(|(dialect, opening, turn)| {
        let turn = turn.replace("CODE", AWKWARD).replace("JSON", &spaced).replace("COMPACT", &arguments().to_string());
        (dialect, opening, turn)
    })
}
