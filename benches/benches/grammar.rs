//! Masks and compilation on a real vocabulary.
//!
//! `TALLOW_TOKENIZER` is the path of a `tokenizer.json`. `TALLOW_SCHEMAS` may name a file with a `{"schema"}` on each
//! line, in place of the few that the tests use. Criterion gives means, so the quantiles are printed beside them.

#[path = "../../crates/grammar/tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};
use std::{env, fs};

use common::{Walker, for_answer, for_arguments};
use criterion::{Criterion, criterion_group, criterion_main};
use serde_json::{Value, json};
use tallow_grammar::{Compiler, Matcher, Rule, Scope, Spacing};
use tokenizers::EncodeOptions;

const TOKENS_PER_WALK: usize = 200;

struct Model {
    compiler: Compiler,
    tokens: Vec<Vec<u8>>,
    end: u32,
    /// Numbers each schema, so that no cache has seen it.
    serial: u64,
}

impl Model {
    fn load(path: &str) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let tokens = llguidance::token_bytes_from_tokenizer_json(&serde_json::from_str(&text).unwrap()).unwrap();
        let end = tokens.iter().position(|bytes| bytes.len() > 1 && bytes[0] == 0xFF).expect("a control token") as u32;
        let tokenizer = tokenizers::from_str(&text).unwrap();
        let tokenize = move |text: &str| {
            let mut ids = Vec::new();
            tokenizer.encode_into(text, &EncodeOptions::no_specials(), &mut ids).unwrap();
            ids.into_iter().map(u32::from).collect()
        };
        Self { compiler: Compiler::new(&tokens, &[end], tokenize).unwrap(), tokens, end, serial: 0 }
    }

    fn unseen(&mut self, schema: &Value) -> Value {
        self.serial += 1;
        let mut schema = schema.clone();
        schema["$comment"] = self.serial.to_string().into();
        schema
    }

    fn compile(&self, schema: &Value) -> Matcher {
        self.compiler
            .compile(&Rule::Json(for_answer(schema, true).unwrap(), Spacing::Compact), Scope::default())
            .unwrap()
    }

    fn compile_tools(&self, tools: &[Value]) -> Matcher {
        let calls = tools.iter().enumerate().map(|(i, parameters)| {
            let arguments = Rule::Json(for_arguments(parameters, false).unwrap(), Spacing::Spaced);
            Rule::Sequence(vec![Rule::Literal(format!("{{\"name\": \"tool_{i}\", \"arguments\": ")), arguments])
        });
        self.compiler.compile(&Rule::Choice(calls.collect()), Scope::default()).unwrap()
    }

    /// Each mask's time, on a random walk.
    fn walk(&self, matcher: Matcher, seed: u64) -> Vec<Duration> {
        let mut times = Vec::new();
        let walker = Walker { tokens: &self.tokens, end: self.end, max_tokens: TOKENS_PER_WALK };
        walker.walk(matcher, seed, |matcher| timed(&mut times, || matcher.mask())).unwrap();
        times
    }
}

fn timed<T>(times: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    times.push(start.elapsed());
    result
}

/// Each of criterion's samples is the mean of one whole batch, since the times within a batch differ a thousandfold.
fn measure(c: &mut Criterion, name: &str, mut batch: impl FnMut() -> Vec<Duration>) {
    let mut all = Vec::<Duration>::new();
    c.bench_function(&format!("grammar/{name}"), |b| {
        b.iter_custom(|count| {
            let times = batch();
            all.extend(&times);
            times.iter().sum::<Duration>().mul_f64(count as f64 / times.len() as f64)
        })
    });
    if !all.is_empty() {
        all.sort();
        let (count, mean) = (all.len(), all.iter().sum::<Duration>() / all.len() as u32);
        let [median, p99, max] = [50, 99, 100].map(|percent| all[(count - 1) * percent / 100]);
        println!("{name}: {count} times; mean {mean:.1?}, median {median:.1?}, p99 {p99:.1?}, max {max:.1?}\n");
    }
}

fn grammar(c: &mut Criterion) {
    let Ok(tokenizer) = env::var("TALLOW_TOKENIZER") else {
        return println!("grammar: set TALLOW_TOKENIZER to the path of a tokenizer.json");
    };
    let mut model = Model::load(&tokenizer);
    let built_in = include_str!("../../crates/grammar/tests/schemas.jsonl");
    let lines = env::var("TALLOW_SCHEMAS").map_or(built_in.into(), |path| fs::read_to_string(path).unwrap());
    let schemas = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["schema"].take());
    let schemas: Vec<_> = schemas.filter(|schema| schema.is_object() && for_answer(schema, true).is_ok()).collect();

    measure(c, "compile", || {
        let mut times = Vec::new();
        for schema in &schemas {
            let schema = model.unseen(schema);
            timed(&mut times, || model.compile(&schema));
        }
        times
    });
    let mut seeds = 0..;
    measure(c, "mask", || {
        schemas.iter().zip(&mut seeds).flat_map(|(schema, seed)| model.walk(model.compile(schema), seed)).collect()
    });

    // A string argument in an XML-style call.
    for (name, field) in [("raw text", json!({})), ("raw text, counted", json!({"minLength": 1, "maxLength": 2000}))] {
        let schema = for_arguments(&json!({"properties": {"text": field}}), false).unwrap();
        let rule = schema.fields()[0].text_rule("\n</parameter>").unwrap();
        measure(c, name, || {
            model.walk(model.compiler.compile(&rule, Scope::default()).unwrap(), seeds.next().unwrap())
        });
    }

    // As a coding agent sends them: 40 tools, 100 KB, most of it descriptions.
    let tool = |tool| {
        let kinds = [json!("string"), json!("integer"), json!("boolean"), json!(["string", "null"])];
        let property =
            |i: usize| (format!("option_{tool}_{i}"), json!({"type": kinds[i % 4], "description": "word ".repeat(52)}));
        json!({"type": "object", "properties": (0..8).map(property).collect::<Value>()})
    };
    let tools: Vec<_> = (0..40).map(tool).collect();
    c.bench_function("grammar/tools, new", |b| {
        b.iter(|| {
            let tools: Vec<_> = tools.iter().map(|tool| model.unseen(tool)).collect();
            model.compile_tools(&tools)
        })
    });
    c.bench_function("grammar/tools, again", |b| b.iter(|| model.compile_tools(&tools)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200));
    targets = grammar
}
criterion_main!(benches);
