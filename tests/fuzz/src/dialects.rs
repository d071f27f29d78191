//! A model's output, which must give the same events however it is cut into tokens.

use std::collections::HashMap;
use std::sync::LazyLock;

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow_chat::{ChatFormat, Event, Finish, OutputFormat, Prompt, Request, Scope, Turn};

use crate::chat_tests::{END, LONGEST_TOKEN, model, request, turns};

#[derive(Serialize, Deserialize)]
struct Output {
    model: usize,
    /// In pieces, so that markers are moved about whole.
    text: Vec<String>,
    stop: Vec<String>,
    has_schema: bool,
    is_cut_off: bool,
}

struct Model {
    format: ChatFormat,
    tokens: HashMap<Vec<u8>, u32>,
}

static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let build = |(dialect, opening, turn): (_, _, String)| {
        let format = model(dialect, opening, &turn);
        let ids = 0..format.vocabulary.size() as u32;
        Model { tokens: ids.map(|id| (format.vocabulary.spelling(id).to_vec(), id)).collect(), format }
    };
    all_turns().map(build).collect()
});

fn all_turns() -> impl Iterator<Item = (&'static str, &'static str, String)> {
    let others = [
        ("llama", "", r#"{"name": "note", "parameters": {"input": "a"}}"#),
        ("glm", "", "<think><tool_call>edit_all</tool_call></think><tool_call>patch\nBEGIN\n+x\nEND"),
    ];
    turns().into_iter().chain(others.map(|(dialect, opening, turn)| (dialect, opening, turn.into())))
}

pub fn seeds() -> Vec<Value> {
    let seed = |(model, (_, _, turn)): (_, (_, _, String))| {
        let text = turn.split_inclusive(['>', ']', '}', '\n']).map(String::from).collect();
        json!(Output { model, text, stop: vec!["\n\nK".into()], has_schema: false, is_cut_off: false })
    };
    all_turns().enumerate().map(seed).collect()
}

pub fn run(input: &[u8]) {
    let Ok(output) = serde_json::from_slice::<Output>(input) else { return };
    let (model, text) = (&MODELS[output.model % MODELS.len()], output.text.concat());
    let format = if output.has_schema { OutputFormat::JsonObject } else { OutputFormat::Text };
    let request = Request { stop: output.stop, format, ..request() };
    let prompt = model.format.prompt(&request).unwrap();
    let mut random = ChaCha8Rng::seed_from_u64(text.len() as u64);
    let cuts = [
        model.cut(&text, |fitting| fitting[0]),
        model.cut(&text, |fitting| fitting[fitting.len() - 1]),
        model.cut(&text, |fitting| *fitting.choose(&mut random).unwrap()),
    ];
    let [by_bytes, others @ ..] = cuts.map(|tokens| model.hear(&request, &prompt, tokens, output.is_cut_off));
    others.iter().for_each(|heard| assert_eq!(*heard, by_bytes, "{} on {text:?}", model.format.dialect()));
}

impl Model {
    /// `pick` chooses among the tokens that could come next, which are ordered by length.
    fn cut(&self, text: &str, mut pick: impl FnMut(&[u32]) -> u32) -> Vec<u32> {
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let fitting = (1..=LONGEST_TOKEN).filter_map(|len| self.tokens.get(rest.get(..len)?).copied());
            let token = pick(&fitting.collect::<Vec<_>>());
            rest = &rest[self.format.vocabulary.spelling(token).len()..];
            tokens.push(token);
        }
        tokens
    }

    /// The reasoning, text, calls and finish.
    fn hear(&self, request: &Request, prompt: &Prompt, tokens: Vec<u32>, is_cut_off: bool) -> String {
        let shape = self.format.shape(request, Scope::default()).unwrap();
        let (mut answer, _) = self.format.listen(request, shape, prompt, usize::MAX).unwrap();
        let end = if is_cut_off { Finish::Length } else { Finish::EndOfTurn };
        let steps = tokens.into_iter().map(|token| (token, None)).chain([(END, Some(end))]);
        let mut turn = Turn::default();
        let events = steps.flat_map(|(token, end)| answer.push(token, Some((0.0, Vec::new())), end));
        let last = match events.inspect(|event| turn.record(event)).find(Event::is_last).unwrap() {
            Event::Finished { reason, .. } => format!("{reason:?}"),
            failure => format!("{failure:?}"),
        };
        let calls: Vec<_> = turn.calls.iter().map(|call| (&call.name, &call.input)).collect();
        format!("{:?}", (&turn.reasoning, &turn.text, calls, last))
    }
}
