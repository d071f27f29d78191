//! Rows in place of tokens' embeddings. Those of other tokens serve as the rows, so a plain prompt is the reference.

mod common;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use candle_core::{DType, Tensor};
use common::samples;
use tallow_engine::{CacheScope, Embedding, Engine, Error, Job, Sample, Settings};
use tallow_kernels::{Device, Rows};
use tokio::sync::oneshot;

const FIXTURE: &str = "llama-bf16";
const RUNS: [Range<usize>; 2] = [21..50, 53..330];

fn start(device: Device, cache_tokens: usize) -> Engine {
    let backend = device.open(2).unwrap();
    Engine::start(common::fixture(FIXTURE, backend.as_ref()), backend.as_ref(), cache_tokens).unwrap()
}

fn is_covered(position: u32) -> bool {
    RUNS.iter().any(|run| run.contains(&(position as usize)))
}

fn tokens(picture: u8) -> Vec<u32> {
    (0..360).map(|at| if is_covered(at) { (at * at + u32::from(picture)) % 256 } else { at % 200 }).collect()
}

fn plain(prompt: Vec<u32>) -> Job {
    let sampling = Settings { temperature: 0.0, logprobs: Some(2), ..Settings::default() };
    Job { max_tokens: 40, sampling, ..Job::new(CacheScope::for_account("a"), prompt) }
}

fn rows(picture: u8) -> Rows {
    let path = format!("{}/../../tests/fixtures/{FIXTURE}/model.safetensors", env!("CARGO_MANIFEST_DIR"));
    let table = &candle_core::safetensors::load(path, &candle_core::Device::Cpu).unwrap()["model.embed_tokens.weight"];
    let ids = Tensor::from_iter(RUNS.into_iter().flat_map(|run| tokens(picture)[run].to_vec()), table.device());
    table.index_select(&ids.unwrap(), 0).and_then(|rows| rows.to_dtype(DType::F32)).unwrap().into()
}

/// Every picture has the same tokens. `answer` is handed the way to deliver its rows.
fn pictured(picture: u8, answer: impl Fn(oneshot::Sender<Result<Rows, Error>>) + Send + 'static) -> Job {
    let compute = Box::new(move || {
        let (sender, receiver) = oneshot::channel();
        answer(sender);
        receiver
    });
    let prompt = (0..).zip(tokens(0)).map(|(at, token)| if is_covered(at) { 0 } else { token }).collect();
    Job { embeddings: vec![Embedding { key: [picture; 32], runs: RUNS.into(), compute }], ..plain(prompt) }
}

fn counted(picture: u8, calls: &Arc<AtomicUsize>) -> Job {
    let (calls, rows) = (Arc::clone(calls), rows(picture));
    pictured(picture, move |sender| drop((calls.fetch_add(1, Relaxed), sender.send(Ok(rows.clone())))))
}

fn expected(picture: u8) -> Vec<Sample> {
    samples(start(Device::cpu(), 512).submit(plain(tokens(picture))).unwrap())
}

#[test]
fn the_cache_tells_pictures_apart_and_spares_their_encoding() {
    let (engine, calls) = (start(Device::cpu(), 2048), Arc::default());
    assert_ne!(expected(1), expected(2));
    for (picture, encoded) in [(1, 1), (2, 2), (1, 2), (2, 2)] {
        assert_eq!(samples(engine.submit(counted(picture, &calls)).unwrap()), expected(picture));
        assert_eq!(calls.load(Relaxed), encoded);
    }
}

#[test]
fn preempted_sequences_get_their_rows_again() {
    // Three prompts fit, and their answers don't.
    let (engine, calls) = (start(Device::cpu(), 1088), Arc::default());
    let generations: Vec<_> = (1..=6).map(|picture| engine.submit(counted(picture, &calls)).unwrap()).collect();
    for (picture, generation) in (1..).zip(generations) {
        assert_eq!(samples(generation), expected(picture));
    }
}

#[test]
fn others_run_while_one_waits_and_when_it_fails() {
    let (engine, (asked, senders)) = (start(Device::cpu(), 2048), mpsc::channel());
    let mut waiting = engine.submit(pictured(1, move |sender| asked.send(sender).unwrap())).unwrap();
    let sender = senders.recv().unwrap();
    assert_eq!(samples(engine.submit(plain(tokens(2))).unwrap()), expected(2));
    drop(sender.send(Err(Error::Failed("no rows".into()))));
    assert_eq!(waiting.next().unwrap().unwrap_err().to_string(), "no rows");
    assert!(engine.is_running());
}
