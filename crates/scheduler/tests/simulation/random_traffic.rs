//! Seeded limits, arrivals, stalls, hang-ups, drafts and failed steps.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tallow_scheduler::{Limits, Readiness};

use crate::fake_model::{Memory, Request, VOCABULARY};
use crate::world::World;

const SEEDS: u64 = 6000;

fn random_request(rng: &mut StdRng, world: &World, stem: &[u32]) -> Request {
    // The last token is never computed, so it needs no place.
    let final_len = rng.random_range(2..=(world.limits.pool_tokens() + 1).min(48));
    let (prompt_len, shared) = (rng.random_range(1..final_len), rng.random_range(0..stem.len()));
    let own = std::iter::repeat_with(|| rng.random_range(0..VOCABULARY as u32));
    let prompt = stem[..shared].iter().copied().chain(own).take(prompt_len).collect();
    Request::new(rng.random_range(0..3), prompt, final_len)
}

fn simulate(seed: u64) -> World {
    let mut rng = StdRng::seed_from_u64(seed);
    let running = rng.random_range(1..8);
    let (pages, page_tokens) = (rng.random_range(1..24), rng.random_range(1..6));
    let mut limits = Limits::paged(pages, page_tokens, running + rng.random_range(1..24), running);
    if rng.random() {
        limits.window = Some(rng.random_range(1..20));
        limits.window_pages = limits.window_pages_for(1) + rng.random_range(0..30);
    }
    if rng.random() {
        limits.slots = rng.random_range(1..16);
    }
    let mut world = World { runs_ahead: seed % 2 == 1, ..World::new(limits) };
    let stem: Vec<u32> = (0..48).map(|_| rng.random_range(0..VOCABULARY as u32)).collect();

    // Requests keep coming until `busy_until`, and none may be overtaken for ever in the meantime.
    let (busy_until, mut last_progress_of_oldest) = (rng.random_range(10..200), 0);
    for now in 0.. {
        if now >= busy_until && world.requests.is_empty() {
            break;
        }
        while now < busy_until && world.requests.len() < 12 && rng.random_bool(0.3) {
            world.add(random_request(&mut rng, &world, &stem));
        }
        world.requests.retain(|&id, request| {
            if rng.random_bool(0.02) {
                request.stalled_until = now + rng.random_range(1..30);
            }
            world
                .scheduler
                .set_readiness(id, if now < request.stalled_until { Readiness::Stalled } else { Readiness::Ready });
            let aborted = rng.random_bool(0.004);
            aborted.then(|| world.scheduler.remove(id)).is_none()
        });

        world.scheduler.limit_prompt_tokens(if seed.is_multiple_of(5) { rng.random_range(8..16) } else { usize::MAX });
        let mut plan = world.scheduler.schedule();
        if seed.is_multiple_of(4) {
            world.draft(&mut plan, |draft| {
                draft.truncate(rng.random_range(0..10));
                draft.iter_mut().for_each(|token| *token ^= u32::from(rng.random_bool(0.2)));
            });
        }
        let is_ready = |request: &Request| now >= request.stalled_until;
        assert!(plan.chunks.iter().all(|chunk| is_ready(&world.requests[&chunk.sequence])), "a slow reader was run");
        assert_eq!(plan.chunks.is_empty(), !world.requests.values().any(is_ready), "a ready request waits on nothing");
        let oldest = world.requests.first_key_value();
        if oldest.is_none_or(|(id, request)| !is_ready(request) || plan.chunks.iter().any(|c| c.sequence == *id)) {
            last_progress_of_oldest = now;
        }
        // At worst it has lost its place while stalled, and must wait out those that were running.
        assert!(now - last_progress_of_oldest <= 2 * 48 && now < 20_000, "a request waits for ever");

        if rng.random_bool(0.003) {
            world.memory = Memory::new(limits);
            world.resolve();
            world.scheduler.discard_step();
            world.requests.values_mut().for_each(|request| request.computed.fill(true));
        } else {
            world.run(&plan);
        }
    }
    world.scheduler.audit().expect("pages are not conserved");
    world
}

#[test]
fn any_traffic_gives_the_results_of_solo_runs() {
    let mut totals = [0; 3];
    for seed in 0..SEEDS {
        let world = std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("with seed {seed}"));
        totals
            .iter_mut()
            .zip([world.cached, world.recomputed, world.foretold])
            .for_each(|(total, more)| *total += more);
    }
    assert!(totals.iter().all(|&total| total > SEEDS as usize), "too few hits, preemptions or drafts: {totals:?}");
}
