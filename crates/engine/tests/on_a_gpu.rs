//! The engine on a device that samples by itself and runs a step ahead: the CUDA kernels, emulated.

#![cfg(feature = "emulator")]

mod common;

use common::samples;
use tallow_engine::{
    CacheScope, Constraint, Engine, Error, Finish, Guidance, Job, Mask, Output, Sample, Settings, Speculation,
};
use tallow_kernels::{Backend, Device};

const GPU: Device = Device::Emulated { chip: tallow_kernels::Chip::Ampere, backwards: false };

fn start(backend: &dyn Backend, fixture: &str, cache_tokens: usize) -> Engine {
    let model = common::fixture(fixture, backend);
    tallow_engine::rehearse(model.as_ref(), backend).unwrap();
    Engine::start_with(model, backend, cache_tokens, Speculation { tokens: Some(0), ..Default::default() }).unwrap()
}

fn job(index: u32) -> Job {
    let prompt = (0..20).chain((0..index * 7).map(|at| (at * at + index) % 256)).collect();
    let sampling =
        Settings { top_p: 0.9, seed: index.into(), frequency_penalty: 0.5, logprobs: Some(1), ..Settings::default() };
    Job { max_tokens: 30, sampling, ..Job::new(CacheScope::for_account("a"), prompt) }
}

struct Always(Guidance);

impl Constraint for Always {
    fn advance(&mut self, _: Option<u32>) -> Result<Guidance, String> {
        Ok(self.0.clone())
    }
}

fn steered(job: Job, forced: Vec<u32>, mask: Option<Mask>) -> Job {
    Job { constraint: Some(Box::new(Always(Guidance { forced, mask }))), ..job }
}

#[test]
fn running_ahead_changes_nothing_and_replays_graphs() {
    for fixture in ["autoround-w4", "families/deepseek-v4-w4"] {
        let backend = GPU.open(1).unwrap();
        let run = |job| samples(start(backend.as_ref(), fixture, 256).submit(job).unwrap());
        let ahead = run(job(1));
        assert!(backend.accelerator().unwrap().take_activity().replays >= 24, "{fixture}");
        // A constraint makes each step wait for the last, even if it rules nothing out.
        assert!(ahead.len() == 30 && ahead == run(steered(job(1), Vec::new(), None)), "{fixture}");
    }
}

/// Two models share the device, and their pools are so small that sequences are preempted.
#[test]
fn a_crowd_is_scored_as_the_reference_scores_it() {
    let (fixtures, gpu) = (["families/mistral-w4", "families/qwen3.5-w4-free"], GPU.open(1).unwrap());
    let engines = fixtures.map(|fixture| start(gpu.as_ref(), fixture, 192));
    let crowds =
        engines.each_ref().map(|engine| Vec::from_iter((0..6).map(|index| engine.submit(job(index)).unwrap())));
    for (fixture, crowd) in fixtures.into_iter().zip(crowds) {
        let judge = start(Device::Reference.open(1).unwrap().as_ref(), fixture, 256);
        for (index, ours) in (0..).zip(crowd.into_iter().map(samples)) {
            let theirs = samples(
                judge.submit(steered(job(index), ours.iter().map(|sample| sample.token).collect(), None)).unwrap(),
            );
            let score = |sample: &Sample| sample.logprobs.as_ref().unwrap().chosen;
            let worst =
                ours.iter().zip(&theirs).map(|(ours, theirs)| (score(ours) - score(theirs)).abs()).fold(0.0, f32::max);
            assert!(ours.len() == 30 && worst < 0.25, "{fixture}, job {index}: {worst}");
        }
    }
}

#[test]
fn stops_masks_and_failures_touch_only_their_own_job() {
    let engine = start(GPU.open(1).unwrap().as_ref(), "autoround-w4", 512);
    let free = samples(engine.submit(job(0)).unwrap());
    let stopped: Vec<_> = engine.submit(Job { stop_tokens: vec![free[0].token], ..job(0) }).unwrap().collect();
    assert!(matches!(stopped[..], [Ok(Output { finish: Some(Finish::StopToken), cached_tokens: 16, .. })]));

    let [masked, impossible] =
        [[0, u32::MAX], [0, 0]].map(|words| engine.submit(steered(job(2), vec![7], Some(Mask(words.into())))).unwrap());
    drop(engine.submit(job(3)).unwrap().next());
    let masked = samples(masked);
    assert!(masked.len() == 30 && masked.chunks(2).all(|two| two[0].token == 7 && (32..64).contains(&two[1].token)));
    assert!(matches!(impossible.collect::<Vec<_>>()[..], [Ok(_), Err(Error::Failed(_))]));
}
