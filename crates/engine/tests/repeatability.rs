//! A job's tokens and log probabilities are the same, bit for bit, whatever else the engine is doing.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;

use common::samples;
use tallow_engine::{
    CacheScope, Constraint, Engine, Error, Finish, Guidance, Job, Mask, Sample, Settings, Speculation,
};
use tallow_kernels::{Batch, Device, Rows};
use tallow_model::{LayerState, Model, State};

/// A prompt with this token makes the model panic.
const POISON: u32 = 270;
/// So does a step of more rows than this, as if memory had run out.
const MOST_ROWS: usize = 600;

/// Counts the rows that a model computes.
struct Watched(Box<dyn Model>, Arc<AtomicUsize>);

impl Model for Watched {
    fn vocab_size(&self) -> usize {
        self.0.vocab_size()
    }

    fn context_length(&self) -> usize {
        self.0.context_length()
    }

    fn layer_states(&self) -> Vec<LayerState> {
        self.0.layer_states()
    }

    fn forward(&self, batch: &Batch, state: &mut State) -> candle_core::Result<Rows> {
        assert!(!batch.tokens().contains(&POISON) && batch.tokens().len() <= MOST_ROWS);
        self.1.fetch_add(batch.tokens().len(), Relaxed);
        self.0.forward(batch, state)
    }
}

fn start(fixture: &str, cache_tokens: usize) -> (Engine, Arc<AtomicUsize>) {
    let (backend, rows) = (Device::cpu().open(2).unwrap(), Arc::default());
    let model = Watched(common::fixture(fixture, backend.as_ref()), Arc::clone(&rows));
    let no_drafts = Speculation { tokens: Some(0), ..Default::default() };
    (Engine::start_with(Box::new(model), backend.as_ref(), cache_tokens, no_drafts).unwrap(), rows)
}

/// Jobs share the start of their prompts, and differ in length, seed and temperature.
fn job(index: u32) -> Job {
    let prompt = (0..40).chain((0..index * 37).map(|at| (at * at + index) % 256)).collect();
    let sampling = Settings {
        temperature: (index % 2) as f32,
        top_p: 0.9,
        seed: index.into(),
        logit_bias: vec![(POISON, -100.0)],
        logprobs: Some(2),
        ..Settings::default()
    };
    Job { max_tokens: 60, sampling, ..Job::new(CacheScope::for_account("a"), prompt) }
}

fn run_together(engine: &Engine, jobs: impl Iterator<Item = Job>) -> Vec<Vec<Sample>> {
    let generations: Vec<_> = jobs.map(|job| engine.submit(job).unwrap()).collect();
    generations.into_iter().map(samples).collect()
}

#[test]
fn alone_in_a_crowd_from_the_cache_and_after_preemption() {
    for fixture in ["autoround-w4", "autoround-w3", "smollm3", "autoround-granite-moe"] {
        let jobs = || (0..10).map(job);
        let alone: Vec<_> = jobs().map(|job| samples(start(fixture, 512).0.submit(job).unwrap())).collect();
        let without_sharing: usize = jobs().map(|job| job.prompt.len() + job.max_tokens - 1).sum();

        let (engine, rows) = start(fixture, 8192);
        assert!(run_together(&engine, jobs()) == alone, "{fixture} in a crowd");
        let cold = rows.swap(0, Relaxed);
        assert_eq!(cold, without_sharing - 9 * 32, "the two shared pages are computed once");
        assert!(run_together(&engine, jobs()) == alone, "{fixture} from the cache");
        assert!(rows.load(Relaxed) <= 10 * (16 + 59));

        let (engine, rows) = start(fixture, 448);
        assert!(run_together(&engine, jobs()) == alone, "{fixture} after preemption");
        assert!(rows.load(Relaxed) > cold, "nothing was preempted");
    }
}

#[test]
fn windows_and_slots_change_nothing_either() {
    for family in ["laguna-w4", "deepseek-v4-w4", "inkling-w4", "kimi-k3-w3", "qwen3.5-moe-w4", "mistral-w4"] {
        let (fixture, jobs) = (format!("families/{family}"), || (0..10).map(job));
        let alone: Vec<_> = jobs().map(|job| samples(start(&fixture, 512).0.submit(job).unwrap())).collect();
        let (roomy, cramped) = (start(&fixture, 1 << 16).0, start(&fixture, 448).0);
        for (engine, case) in [(&roomy, "in a crowd"), (&roomy, "from the cache"), (&cramped, "after preemption")] {
            assert!(run_together(engine, jobs()) == alone, "{family} {case}");
        }

        let answer = alone[7].iter().map(|sample| sample.token);
        let second_turn =
            || Job { prompt: job(7).prompt.into_iter().chain(answer.clone()).chain(0..30).collect(), ..job(7) };
        let generation = roomy.submit(second_turn()).unwrap();
        let outputs: Vec<_> = generation.map(Result::unwrap).collect();
        assert_eq!(outputs[0].cached_tokens, (299 + 59) / 16 * 16, "{family}");
        let cold = samples(start(&fixture, 512).0.submit(second_turn()).unwrap());
        assert!(outputs.into_iter().map(|output| output.sample).eq(cold), "{family} in a second turn");
    }
}

#[test]
fn a_prompt_repeated_extended_or_cut_short_gives_what_it_does_cold() {
    for fixture in ["autoround-w4", "families/qwen3.5-moe-w4", "families/deepseek-v4-w4"] {
        let (warm, _) = start(fixture, 1 << 14);
        for len in [96, 96, 150, 64, 41] {
            let job = || Job { prompt: job(4).prompt[..len].to_vec(), max_tokens: 20, ..job(4) };
            let cold = samples(start(fixture, 512).0.submit(job()).unwrap());
            assert!(samples(warm.submit(job()).unwrap()) == cold, "{fixture}, {len} tokens");
        }
    }
}

#[test]
fn a_long_prompt_needs_no_memory_for_all_of_its_rows_at_once() {
    let job = Job { prompt: vec![7; 3 * MOST_ROWS], ..job(0) };
    assert_eq!(samples(start("autoround-w4", 4096).0.submit(job).unwrap()).len(), 60);
}

#[test]
fn cached_tokens_are_whole_pages_of_the_same_account() {
    let (engine, _) = start("autoround-w4", 4096);
    let cached = |account, len| {
        let job = Job { max_tokens: 1, ..Job::new(CacheScope::for_account(account), (0..len).collect()) };
        engine.submit(job).unwrap().next().unwrap().unwrap().cached_tokens
    };
    let hits =
        [cached("a", 100), cached("a", 100), cached("b", 100), cached("a", 200), cached("a", 64), cached("a", 3)];
    assert_eq!(hits, [0, 96, 0, 96, 48, 0]);
}

#[test]
fn unread_and_dropped_generations_make_way() {
    let (engine, rows) = start("autoround-w4", 256);
    let endless = || Job { max_tokens: usize::MAX, ..job(1) };
    let (unread, mut dropped) = (engine.submit(endless()).unwrap(), engine.submit(endless()).unwrap());
    dropped.next();
    drop(dropped);
    let whole = samples(engine.submit(endless()).unwrap());
    assert_eq!(whole.len(), 256 - 77, "the limit is clamped to the pool");
    assert!(samples(unread) == whole);

    rows.store(0, Relaxed);
    samples(engine.submit(Job { max_tokens: 5, ..Job::new(CacheScope::for_account("b"), vec![1]) }).unwrap());
    assert_eq!(rows.load(Relaxed), 5, "something else was still running");
}

#[test]
fn a_job_ends_at_its_stop_token() {
    let (engine, _) = start("autoround-w4", 256);
    let first = engine.submit(job(0)).unwrap().next().unwrap().unwrap().sample.token;
    let outputs = engine.submit(Job { stop_tokens: vec![first], ..job(0) }).unwrap();
    assert_eq!(outputs.map(|output| output.unwrap().finish).collect::<Vec<_>>(), [Some(Finish::StopToken)]);
}

#[test]
fn failures_leave_the_engine_sound() {
    let (engine, _) = start("autoround-w4", 256);
    assert!(matches!(engine.submit(job(9)), Err(Error::PromptTooLong { tokens: 373, maximum: 255 })));
    assert!(matches!(engine.submit(Job { prompt: vec![9999], ..job(0) }), Err(Error::Invalid(_))));

    // The failed step had published the pages of this prefix, and never filled them.
    let mut poisoned = job(1);
    poisoned.prompt.push(POISON);
    assert!(matches!(engine.submit(poisoned).unwrap().collect::<Vec<_>>()[..], [Err(Error::Failed(_))]));
    assert!(samples(engine.submit(job(1)).unwrap()) == samples(start("autoround-w4", 256).0.submit(job(1)).unwrap()));
}

struct Steered<F>(F);

impl<F: FnMut(Option<u32>) -> Result<Guidance, String> + Send> Constraint for Steered<F> {
    fn advance(&mut self, sampled: Option<u32>) -> Result<Guidance, String> {
        self.0(sampled)
    }
}

fn steered(job: Job, advance: impl FnMut(Option<u32>) -> Result<Guidance, String> + Send + 'static) -> Job {
    Job { constraint: Some(Box::new(Steered(advance))), ..job }
}

#[test]
fn forced_tokens_are_the_same_at_once_and_one_by_one() {
    let (engine, _) = start("autoround-w4", 512);
    let run = |logprobs| {
        let job = Job { sampling: Settings { logprobs, frequency_penalty: 0.5, ..job(1).sampling }, ..job(1) };
        let pattern = |_| Ok(Guidance { forced: vec![7, 8, 9], mask: Some(Mask([0, u32::MAX].into())) });
        samples(engine.submit(steered(job, pattern)).unwrap())
    };
    let (at_once, scored) = (run(None), run(Some(1)));
    assert!(at_once.iter().map(|sample| sample.token).eq(scored.iter().map(|sample| sample.token)));
    assert_eq!(at_once.len(), 60);
    assert!(at_once.chunks(4).all(|four| four[2].token == 9 && (32..64).contains(&four[3].token)));

    let free = samples(engine.submit(Job { max_tokens: 1, ..job(1) }).unwrap());
    let (forced, free) = (scored[0].logprobs.as_ref().unwrap(), free[0].logprobs.as_ref().unwrap());
    assert!(forced.top[0] == free.top[0] && forced.chosen < free.top[0].1, "the scores are the model's own");
}

#[test]
fn a_slow_or_failing_constraint_holds_up_nobody_else() {
    let (engine, _) = start("autoround-w4", 512);
    let (release, released) = mpsc::channel::<()>();
    let stuck = engine.submit(steered(job(1), move |_| Err(released.recv().unwrap_err().to_string()))).unwrap();
    assert_eq!(samples(engine.submit(job(2)).unwrap()).len(), 60);
    drop(release);
    assert!(matches!(stuck.collect::<Vec<_>>()[..], [Err(Error::Constraint(_))]));
}

#[test]
fn a_forced_token_that_the_model_lacks_fails_only_its_job() {
    let (engine, _) = start("autoround-w4", 512);
    let beside = engine.submit(job(2)).unwrap();
    let wrong = engine.submit(steered(job(1), |_| Ok(Guidance { forced: vec![9999], mask: None }))).unwrap();
    assert!(matches!(wrong.collect::<Vec<_>>()[..], [Err(Error::Constraint(_))]));
    assert_eq!(samples(beside).len(), 60);
}

#[test]
fn a_constraint_that_is_done_is_asked_no_more() {
    struct Once;
    impl Constraint for Once {
        fn advance(&mut self, sampled: Option<u32>) -> Result<Guidance, String> {
            sampled.map_or(Ok(Guidance { forced: vec![7], mask: Some(Mask([0, u32::MAX].into())) }), |_| {
                Err("asked".into())
            })
        }

        fn is_done(&self) -> bool {
            true
        }
    }
    let answer =
        samples(start("autoround-w4", 512).0.submit(Job { constraint: Some(Box::new(Once)), ..job(1) }).unwrap());
    assert_eq!((answer.len(), answer[0].token), (60, 7));
    assert!(answer[1..].iter().all(|sample| (32..64).contains(&sample.token)));
}
