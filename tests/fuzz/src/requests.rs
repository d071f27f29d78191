//! A body in any format, through its prompt and its grammar to a reply of random tokens.

use std::sync::LazyLock;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};
use tallow_api::{Body, ChatRequest, Format, Frames, MessagesRequest, ResponsesRequest, Writer};
use tallow_chat::{ChatFormat, Finish, FormatSource, Message, Part, Result, Scope, Syntax};

use crate::chat_tests::{END, built_in};
use crate::grammar_tests::allowed;
use crate::text;

const MAX_TOKENS: usize = 48;

static MODELS: LazyLock<Vec<ChatFormat>> = LazyLock::new(|| {
    let templates = ["tests/fixtures/templates/thinker.jinja", "tests/fixtures/tokenizer/chat_template.jinja"];
    let with_template = |path| {
        let tokenizer = serde_json::from_str(&text("tests/fixtures/tokenizer/tokenizer.json")).unwrap();
        let source =
            FormatSource { tokenizer, template: Some(text(path)), end_tokens: vec![END], ..Default::default() };
        ChatFormat::new(source).unwrap()
    };
    let families = ["deepseek_v4", "inkling_mm_model", "kimi_k3"];
    templates.map(with_template).into_iter().chain(families.map(built_in)).collect()
});

/// The bodies that prompts are tested with, and examples of each format's schema.
pub fn seeds() -> Vec<Value> {
    let bodies: Map<_, _> = serde_json::from_str(&text("tests/fixtures/prompts/requests.json")).unwrap();
    let (mut seeds, document) = (Vec::from_iter(bodies.into_values()), tallow_api::openapi());
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for path in [ChatRequest::PATH, ResponsesRequest::PATH, MessagesRequest::PATH] {
        let schema = &document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"];
        seeds.extend((0..200).map(|_| example(schema, &document, &mut random)));
    }
    seeds
}

fn example(schema: &Value, document: &Value, random: &mut ChaCha8Rng) -> Value {
    let list = |keyword: &str| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
    let target = schema["$ref"].as_str().and_then(|reference| document.pointer(&reference[1..]));
    let branches = ["anyOf", "oneOf"].map(|keyword| list(keyword).choose(random));
    let parts = target.into_iter().chain(list("allOf")).chain(branches.into_iter().flatten());
    let mut parts: Vec<_> = parts.map(|part| example(part, document, random)).collect();
    let listed = schema.get("const").or(list("enum").choose(random));
    let own = match list("type").first().unwrap_or(&schema["type"]).as_str() {
        _ if let Some(listed) = listed => listed.clone(),
        Some("object") => {
            let mut members = Map::new();
            for (key, member) in schema["properties"].as_object().into_iter().flatten() {
                if list("required").iter().any(|name| name == key) || random.random_bool(0.3) {
                    members.insert(key.clone(), example(member, document, random));
                }
            }
            members.into()
        }
        Some("array") => (0..random.random_range(1..3)).map(|_| example(&schema["items"], document, random)).collect(),
        Some("string") => json!(["a", "a", "{}", "user", "assistant", "auto", "high", "<|im_end|>"].choose(random)),
        Some("integer") => json!(20),
        Some("number") => json!(0.5),
        Some("boolean") => json!(random.random::<bool>()),
        Some(_) => Value::Null,
        None => parts.pop().unwrap_or(json!({"type": "object", "properties": {"a": {"type": "string"}}})),
    };
    let Value::Object(mut members) = own else { return own };
    members.extend(parts.iter().filter_map(Value::as_object).flat_map(Map::clone));
    members.into()
}

pub fn run(input: &[u8]) {
    let model = &MODELS[input.len() % MODELS.len()];
    for serve in [serve::<ChatRequest>, serve::<ResponsesRequest>, serve::<MessagesRequest>] {
        drop(serve(input, model));
    }
}

fn serve<F: Format>(input: &[u8], model: &ChatFormat) -> Result<()> {
    let (mut request, mut writer) = Body::<F>::parse(input)?.translate("model")?;
    for part in request.messages.iter_mut().flat_map(Message::parts_mut) {
        if let Part::Attachment(_) = part {
            *part = Part::Text("What the file says.".into());
        }
    }
    let vocabulary = &model.vocabulary;
    request.check(vocabulary.size())?;
    let (shape, prompt) = (model.shape(&request, Scope::default())?, model.prompt(&request)?);
    let limit = request.max_tokens.map_or(MAX_TOKENS, |asked| asked.min(MAX_TOKENS));
    let (mut answer, mut guide) = model.listen(&request, shape, &prompt, limit)?;

    let (mut frames, mut random) = (Frames::default(), ChaCha8Rng::seed_from_u64(input.len() as u64));
    writer.open(prompt.tokens.len(), &mut frames);
    // A client's own grammar may have dead ends.
    let mut tools = request.tools.iter().chain(request.messages.iter().flat_map(Message::tools));
    let has_own_grammar = tools.any(|tool| matches!(tool.syntax, Syntax::Lark(_) | Syntax::Regex(_)));
    let mut sampled = None;
    loop {
        let guidance = guide.as_mut().map(|guide| guide.advance(sampled)).transpose();
        if guidance.is_err() && has_own_grammar {
            return Ok(());
        }
        let guidance = guidance.expect("an answer that has begun can go on").unwrap_or_default();
        let choices = guidance.mask.map_or_else(|| (0..vocabulary.size() as u32).collect(), |mask| allowed(&mask.0));
        sampled = Some(*choices.choose(&mut random).expect("a mask allows some token"));
        for token in guidance.forced.into_iter().chain(sampled) {
            let is_cut = answer.usage.completion_tokens + 1 == limit;
            let end = vocabulary.end_tokens.contains(&token).then_some(Finish::EndOfTurn);
            let scores = request.logprobs.map(|_| (0.0, vec![(token, 0.0)]));
            for event in answer.push(token, scores, end.or(is_cut.then_some(Finish::Length))) {
                let is_last = event.is_last();
                writer.write(event, &mut frames);
                if is_last {
                    serde_json::to_vec(&writer.into_reply()).unwrap();
                    return Ok(());
                }
            }
        }
    }
}
