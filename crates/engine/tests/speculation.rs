//! Drafts save steps, and change no token and no log probability.

mod common;

use common::{fixture, samples};
use tallow_engine::{CacheScope, Constraint, Engine, Error, Guidance, Job, Mask, Sample, Settings, Speculation};
use tallow_kernels::Device;

fn start(device: Device, name: &str, draft: Option<&str>, tokens: Option<usize>, cache_tokens: usize) -> Engine {
    let backend = device.open(2).unwrap();
    let speculation = Speculation { model: draft.map(|name| fixture(name, backend.as_ref())), glossary: None, tokens };
    Engine::start_with(fixture(name, backend.as_ref()), backend.as_ref(), cache_tokens, speculation).unwrap()
}

/// Forces two tokens after every fifth, and otherwise allows every other one.
struct Pattern;

impl Constraint for Pattern {
    fn advance(&mut self, sampled: Option<u32>) -> Result<Guidance, String> {
        let forced = if sampled.is_some_and(|token| token.is_multiple_of(5)) { vec![7, 9] } else { Vec::new() };
        Ok(Guidance { forced, mask: Some(Mask([0x5555_5555; 8].into())) })
    }
}

/// Greedy or sampled, scored or not, free or steered.
fn job(account: &str, index: u32) -> Job {
    let sampling = Settings {
        temperature: (index % 2) as f32,
        top_p: 0.9,
        seed: index.into(),
        presence_penalty: 0.1,
        logprobs: (index & 2 == 0).then_some(2),
        ..Settings::default()
    };
    let prompt = (0..20 + index * 31).map(|at| (at * at + index) % 256).collect();
    let constraint = (index & 4 != 0).then(|| Box::new(Pattern) as _);
    Job { max_tokens: 70, sampling, constraint, ..Job::new(CacheScope::for_account(account), prompt) }
}

fn crowd(engine: &Engine, indices: std::ops::Range<u32>) -> Vec<Vec<Sample>> {
    Vec::from_iter(indices.map(|index| engine.submit(job("a", index)).unwrap())).into_iter().map(samples).collect()
}

/// Runs `work`, and returns the tokens that it drafted and those that were right.
fn tally(engine: &Engine, work: impl FnOnce()) -> (u64, u64) {
    // A step is counted after its tokens are sent, and before the next job starts.
    let read = || {
        samples(engine.submit(Job { max_tokens: 1, ..job("idle", 0) }).unwrap());
        (engine.drafts().drafted(), engine.drafts().accepted())
    };
    let (before, (), after) = (read(), work(), read());
    (after.0 - before.0, after.1 - before.1)
}

#[test]
fn earlier_requests_draft_for_every_kind_of_state() {
    let families = ["laguna-w4", "deepseek-v4-w4", "inkling-w4", "kimi-k3-w3", "qwen3.5-moe-w4"];
    for name in families.map(|name| format!("families/{name}")).into_iter().chain(["autoround-w4".into()]) {
        let plain = start(Device::cpu(), &name, None, Some(0), 8192);
        let expected = crowd(&plain, 0..8);
        assert_eq!(plain.drafts().drafted(), 0);
        for (tokens, cache_tokens) in [(Some(5), 8192), (Some(32), 448), (None, 8192)] {
            let engine = start(Device::cpu(), &name, None, tokens, cache_tokens);
            // A crowd may leave no slot to spare, so some also run by themselves.
            let check = |jobs: std::ops::Range<u32>| {
                assert!(crowd(&engine, jobs.clone()) == expected[jobs.start as usize..jobs.end as usize], "{name}");
            };
            let (drafted, accepted) = tally(&engine, || _ = [0..8, 0..8, 0..1, 3..4, 6..7, 7..8].map(check));
            assert!(tokens.is_none() || (100..drafted).contains(&accepted), "{name}: {accepted} of {drafted}");
        }
    }
}

#[test]
fn one_account_never_drafts_for_another() {
    let engine = start(Device::cpu(), "autoround-w4", None, Some(8), 4096);
    let accepted = |account| tally(&engine, || drop(samples(engine.submit(job(account, 1)).unwrap()))).1;
    let [first, other, again] = ["a", "b", "a"].map(accepted);
    assert!(other == first && again > first + 30, "{first}, {other}, {again}");
}

#[test]
fn a_draft_model_guesses_even_sampled_tokens() {
    let expected = crowd(&start(Device::cpu(), "autoround-w4", None, Some(0), 4096), 0..8);
    // A model drafting for itself is right but for the penalty, and the unlikeliest tokens.
    for (draft, least) in [("autoround-w4", 30), ("families/laguna-w4", 0)] {
        let engine = start(Device::cpu(), "autoround-w4", Some(draft), Some(4), 4096);
        let (drafted, accepted) = tally(&engine, || assert!(crowd(&engine, 1..2) == expected[1..2]));
        assert!(drafted > 40 && accepted >= least, "{draft}: {accepted} of {drafted}");
        assert!(crowd(&engine, 0..8) == expected && crowd(&engine, 4..8) == expected[4..], "{draft}");
    }
}

#[test]
fn a_recurrent_draft_model_is_refused() {
    let backend = Device::cpu().open(1).unwrap();
    let speculation =
        Speculation { model: Some(fixture("families/kimi-k3-w3", backend.as_ref())), ..Default::default() };
    let engine = Engine::start_with(fixture("autoround-w4", backend.as_ref()), backend.as_ref(), 256, speculation);
    assert!(matches!(engine, Err(Error::Invalid(problem)) if problem.contains("recurrent")));
}

/// A GPU's sums depend on the batch, so its tokens can be compared only where no two are close.
#[cfg(feature = "emulator")]
#[test]
fn a_gpu_leaves_running_ahead_for_drafts_and_comes_back() {
    for (name, draft) in [("families/qwen3.5-w4-free", None), ("autoround-w4", Some("autoround-w4"))] {
        let run = |engine: &Engine| {
            let job = Job { max_tokens: 24, ..job("a", 3) };
            Vec::from_iter(samples(engine.submit(job).unwrap()).iter().map(|sample| sample.token))
        };
        let gpu = Device::Emulated { chip: tallow_kernels::Chip::Ampere, backwards: false };
        let (expected, engine) = (run(&start(gpu, name, None, Some(0), 512)), start(gpu, name, draft, Some(3), 512));
        let (_, accepted) = tally(&engine, || (0..2).for_each(|_| assert_eq!(run(&engine), expected, "{name}")));
        assert!(accepted >= 8, "{name}: {accepted}");
    }
}
