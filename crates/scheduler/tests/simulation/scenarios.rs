//! What is cached and who goes first, case by case.

use tallow_scheduler::{CacheScope, Limits, Readiness, Scheduler};

use crate::fake_model::Request;
use crate::world::World;

const ROOMY: Limits = Limits::paged(400, 16, 100, 32);
const SLIDING: Limits = Limits { window: Some(40), window_pages: 60, ..ROOMY };
const RECURRENT: Limits = Limits { slots: 24, ..ROOMY };
const BOTH: Limits = Limits { slots: RECURRENT.slots, ..SLIDING };

fn prompt(shared: usize, own: u32) -> Vec<u32> {
    (0..shared as u32).chain([1000 + own; 5]).collect()
}

#[test]
fn a_prefix_still_being_computed_is_computed_once() {
    for limits in [ROOMY, SLIDING, RECURRENT, BOTH] {
        // The pool could not hold ten copies either.
        let mut world = World::new(Limits { pages: if limits.slots > 0 { 400 } else { 80 }, ..limits });
        for own in 0..10 {
            world.add(Request::new(0, prompt(480, own), 486));
        }
        world.drain();
        assert_eq!((world.tokens_computed, world.cached), (480 + 10 * 5, 9 * 480), "{limits:?}");
    }
}

/// Runs a request alone, and returns all of its tokens and how many were cached.
fn ask(world: &mut World, prompt: Vec<u32>, answer_len: usize) -> (Vec<u32>, usize) {
    let final_len = prompt.len() + answer_len;
    let (request, cached_before) = (Request::new(0, prompt, final_len), world.cached);
    let tokens = request.solo_run();
    world.add(request);
    world.drain();
    (tokens, world.cached - cached_before)
}

#[test]
fn a_second_turn_resumes_at_the_end_of_the_answer_or_of_the_prompt() {
    let ways = [(false, None), (true, None), (false, Some(7))];
    for (limits, (runs_ahead, draft_tokens)) in
        [SLIDING, RECURRENT, BOTH].into_iter().flat_map(|limits| ways.map(|way| (limits, way)))
    {
        let mut world = World { runs_ahead, draft_tokens, ..World::new(limits) };
        let (first, _) = ask(&mut world, prompt(300, 0), 200);
        // Far more passes through the windows and slots than they can hold.
        ask(&mut world, (5000..8000).collect(), 600);
        assert_eq!(ask(&mut world, [&first[..], &[7; 30]].concat(), 1).1, 496, "{limits:?}");
        // The answer comes back without its reasoning, and the prompt without its last tokens.
        assert_eq!(ask(&mut world, [&first[..302], &[7; 30]].concat(), 1).1, 288, "{limits:?}");
    }
}

#[test]
fn a_right_draft_is_computed_once_and_saves_its_steps() {
    for limits in [ROOMY, SLIDING, RECURRENT, BOTH] {
        let mut world = World { draft_tokens: Some(3), ..World::new(limits) };
        world.add(Request::new(0, prompt(24, 0), 29 + 80));
        let steps = std::iter::from_fn(|| (!world.requests.is_empty()).then(|| world.step())).count();
        assert_eq!((steps, world.tokens_computed), (80 / 4, 29 + 79), "{limits:?}");
    }
}

#[test]
fn three_slots_for_each_running_sequence_keep_every_prompt_cached() {
    let mut world = World::new(Limits { slots: 12, running: 4, ..ROOMY });
    for (own_tokens, cached) in [(0, 0), (30, 4 * 80)] {
        for own in 0..4 {
            world.add(Request::new(0, [vec![10 + own; 100], vec![7; own_tokens]].concat(), 300));
        }
        world.drain();
        assert_eq!(world.cached, cached);
    }
}

#[test]
fn a_fork_that_has_been_seen_gets_a_snapshot() {
    let mut world = World::new(RECURRENT);
    let hits = [0, 1, 2].map(|own| ask(&mut world, (0..200).chain([1000 + own; 100]).collect(), 5).1);
    assert_eq!(hits, [0, 0, 192]);
}

#[test]
fn a_window_holds_few_pages_however_long_its_sequence() {
    let mut world = World::new(Limits { window_pages: SLIDING.window_pages_for(1), ..SLIDING });
    ask(&mut world, prompt(5000, 0), 500);
    assert_eq!((world.limits.window_pages, world.recomputed), (11, 0));
}

#[test]
fn accounts_share_nothing() {
    let mut world = World::new(ROOMY);
    for (account, cached_so_far) in [(0, 0), (1, 0), (0, 64)] {
        world.add(Request::new(account, prompt(64, 0), 70));
        world.drain();
        assert_eq!(world.cached, cached_so_far);
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one() {
    for (account, len, steps) in [(0, 20, 1), (1, 20, 1), (0, 400, 8), (1, 400, 8)] {
        let mut world = World::new(ROOMY);
        world.add(Request::new(0, prompt(5000, 0), 5006));
        world.step();
        assert_eq!(steps_to_first_token(&mut world, account, len), steps);
    }
}

fn steps_to_first_token(world: &mut World, account: u8, len: usize) -> usize {
    let id = world.add(Request::new(account, vec![77; len], len + 1));
    std::iter::from_fn(|| world.requests.contains_key(&id).then(|| world.step())).count()
}

#[test]
fn a_hundred_queued_requests_do_not_delay_another_account() {
    // The crowd fills the places, the pages, or the steps.
    for (prompt_len, final_len) in [(5, 150), (500, 900), (3000, 3001)] {
        let mut world = World::new(ROOMY);
        for own in 0..100 {
            world.add(Request::new(0, vec![own; prompt_len], final_len));
        }
        (0..20).for_each(|_| world.step());
        assert!(steps_to_first_token(&mut world, 1, 60) <= 2);
    }
}

#[test]
fn a_prompt_that_waits_for_room_does_not_hold_up_a_third_account() {
    let mut world = World::new(ROOMY);
    world.add(Request::new(0, vec![1; 1000], 2000));
    (0..20).for_each(|_| world.step());
    world.add(Request::new(1, vec![2; 6000], 6001));
    assert_eq!(steps_to_first_token(&mut world, 2, 20), 1);
}

#[test]
fn nobody_is_preempted_for_a_prompt_that_would_still_not_fit() {
    for (prompt_len, still_running) in [(6390, 20), (6300, 3)] {
        let mut world = World::new(ROOMY);
        (0..20).for_each(|own| _ = world.add(Request::new(0, vec![own; 15], 100)));
        (0..8).for_each(|_| world.step());
        let long = world.add(Request::new(1, vec![99; prompt_len], prompt_len + 1));
        assert_eq!(
            world.scheduler.schedule().chunks.iter().filter(|chunk| chunk.sequence != long).count(),
            still_running
        );
    }
}

#[test]
fn a_prefix_that_many_share_counts_once_against_a_newcomer() {
    let mut world = World::new(Limits { pages: 330, ..ROOMY });
    (0..2).for_each(|account| _ = world.add(Request::new(account, prompt(2400, 99), 2406)));
    world.drain();
    (0..25).for_each(|own| _ = world.add(Request::new(u8::from(own < 5), prompt(2400, own), 2416)));
    (0..2).for_each(|_| world.step());
    assert!(steps_to_first_token(&mut world, 1, 250) <= 4);
}

#[test]
fn a_sequence_that_will_soon_be_ready_keeps_its_place() {
    for (readiness, is_replaced) in [(Readiness::Soon, false), (Readiness::Stalled, true)] {
        let mut world = World::new(Limits { running: 1, ..ROOMY });
        let [first, _] = [0, 1].map(|own| world.add(Request::new(0, prompt(3, own), 30)));
        world.step();
        world.scheduler.set_readiness(first, readiness);
        assert_eq!(!world.scheduler.schedule().chunks.is_empty(), is_replaced);
    }
}

#[test]
fn a_prompt_larger_than_the_pool_is_refused() {
    let (mut scheduler, scope) = (Scheduler::new(ROOMY), CacheScope::for_account("a"));
    assert!(scheduler.add(scope, vec![0; ROOMY.pool_tokens() + 1]).is_err());
    assert!(scheduler.add(scope, Vec::new()).is_err());
    assert!(scheduler.add(scope, vec![0; ROOMY.pool_tokens()]).is_ok());
}

#[test]
fn every_account_moves_however_few_prompt_tokens_a_step_has() {
    let mut world = World::new(ROOMY);
    world.scheduler.limit_prompt_tokens(4);
    (0..20).for_each(|account| _ = world.add(Request::new(account, vec![1; 200], 201)));
    assert_eq!(steps_to_first_token(&mut world, 99, 3), 3);
}
