//! Runs the scheduler against a fake model that can tell if it was handed a wrong, stale or foreign page or slot.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tallow_scheduler::{CacheScope, Chunk, Limits, Next, Plan, Readiness, Scheduler, SequenceId};

const SEEDS: u64 = 6000;
/// So few that prefixes collide by chance, within accounts and across them.
const VOCABULARY: u64 = 3;
/// For a pending token. It is a real one too, so that a key made from it would be taken for another's.
const STAND_IN: u32 = 0;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What the model writes for the last token of `prefix`.
fn entry(account: u8, prefix: &[u32]) -> u64 {
    hash((account, prefix))
}

fn next_token(entries: &[u64]) -> u32 {
    (hash(entries) % VOCABULARY) as u32
}

struct Request {
    account: u8,
    prompt_len: usize,
    /// The prompt and what has been generated.
    tokens: Vec<u32>,
    /// What the step under way computes after those.
    draft: Vec<u32>,
    final_len: usize,
    stalled_until: usize,
    /// The prompt positions that were computed for this request.
    computed: Vec<bool>,
}

impl Request {
    fn new(account: u8, prompt: Vec<u32>, final_len: usize) -> Self {
        let (prompt_len, computed) = (prompt.len(), vec![false; prompt.len()]);
        Self { account, prompt_len, tokens: prompt, draft: Vec::new(), final_len, stalled_until: 0, computed }
    }

    fn solo_run(&self) -> Vec<u32> {
        let mut tokens = self.tokens[..self.prompt_len].to_vec();
        let mut entries: Vec<_> = (1..tokens.len()).map(|end| entry(self.account, &tokens[..end])).collect();
        while tokens.len() < self.final_len {
            entries.push(entry(self.account, &tokens));
            tokens.push(next_token(&entries));
        }
        tokens
    }
}

struct Memory {
    /// The account and the entry at each place in a page.
    pages: Vec<Option<(u8, u64)>>,
    window_pages: Vec<Option<u64>>,
    /// The entry of the last token that went into each.
    slots: Vec<Option<u64>>,
}

impl Memory {
    fn new(limits: Limits) -> Self {
        let window_pages = vec![None; limits.window_pages * limits.page_tokens];
        Self { pages: vec![None; limits.pool_tokens()], window_pages, slots: vec![None; limits.slots] }
    }
}

struct World {
    limits: Limits,
    scheduler: Scheduler,
    memory: Memory,
    requests: BTreeMap<SequenceId, Request>,
    tokens_computed: usize,
    recomputed: usize,
    cached: usize,
    /// Tokens that were chosen from a draft's rows.
    foretold: usize,
    /// Whether the scheduler learns a step's tokens only once it has planned the next.
    runs_ahead: bool,
    pending: BTreeMap<SequenceId, u32>,
    /// The length of the drafts, all of them right, that [`Self::step`] adds.
    draft_tokens: Option<usize>,
}

impl World {
    fn new(limits: Limits) -> Self {
        let (scheduler, memory) = (Scheduler::new(limits), Memory::new(limits));
        let (requests, pending, runs_ahead, draft_tokens, [tokens_computed, recomputed, cached, foretold]) =
            Default::default();
        Self {
            limits,
            scheduler,
            memory,
            requests,
            tokens_computed,
            recomputed,
            cached,
            foretold,
            runs_ahead,
            pending,
            draft_tokens,
        }
    }

    fn add(&mut self, request: Request) -> SequenceId {
        let scope = CacheScope::for_account(&request.account.to_string());
        let id = self.scheduler.add(scope, request.tokens.clone()).unwrap();
        self.requests.insert(id, request);
        id
    }

    fn place(&self, chunk: &Chunk, position: usize) -> usize {
        let size = self.limits.page_tokens;
        chunk.pages[position / size] as usize * size + position % size
    }

    fn window_place(&self, chunk: &Chunk, position: usize) -> usize {
        let size = self.limits.page_tokens;
        chunk.window_pages[position / size - chunk.skipped_window_pages] as usize * size + position % size
    }

    /// The entry of the token at `position`.
    fn entry(&self, chunk: &Chunk, position: usize) -> Option<u64> {
        let request = &self.requests[&chunk.sequence];
        Some(entry(request.account, &[&request.tokens[..], &request.draft].concat()[..=position]))
    }

    /// Takes the chunks through a recurrent layer one by one, and through a sliding layer all at once.
    fn run_recent_layers(&mut self, plan: &Plan) {
        let end = |chunk: &Chunk| chunk.start + chunk.tokens.len();
        for chunk in plan.chunks.iter().filter(|_| self.limits.slots > 0) {
            if let Some(previous) = chunk.start.checked_sub(1) {
                assert_eq!(self.memory.slots[chunk.slot_before as usize], self.entry(chunk, previous), "a wrong slot");
            }
            self.memory.slots[chunk.slot_after as usize] = self.entry(chunk, end(chunk) - 1);
        }
        let Some(window) = self.limits.window else { return };
        for (chunk, position) in
            plan.chunks.iter().flat_map(|chunk| (chunk.start..end(chunk)).map(move |at| (chunk, at)))
        {
            let place = self.window_place(chunk, position);
            self.memory.window_pages[place] = self.entry(chunk, position);
        }
        for chunk in &plan.chunks {
            for position in (chunk.start + 1).saturating_sub(window)..end(chunk) {
                let found = self.memory.window_pages[self.window_place(chunk, position)];
                assert_eq!(found, self.entry(chunk, position), "a wrong window page");
            }
        }
    }

    fn resolve(&mut self) -> BTreeMap<SequenceId, u32> {
        self.pending.iter().for_each(|(&id, &token)| self.scheduler.resolve(id, token));
        std::mem::take(&mut self.pending)
    }

    /// Stores the whole step and then reads it, as attention does.
    fn run(&mut self, plan: &Plan) {
        assert!(plan.tokens() <= self.limits.step_tokens);
        let late = self.resolve();
        self.run_recent_layers(plan);
        for chunk in &plan.chunks {
            for (position, &token) in (chunk.start..).zip(&chunk.tokens) {
                let (place, entry) = (self.place(chunk, position), self.entry(chunk, position));
                let request = self.requests.get_mut(&chunk.sequence).expect("an ended sequence was scheduled");
                let is_late = late.contains_key(&chunk.sequence) && position + 1 == request.tokens.len();
                let expected = request.tokens.iter().chain(&request.draft).nth(position);
                assert_eq!(Some(&token), if is_late { Some(&STAND_IN) } else { expected });
                self.memory.pages[place] = Some(request.account).zip(entry);
                self.tokens_computed += 1;
                if let Some(computed) = request.computed.get_mut(position) {
                    self.recomputed += usize::from(std::mem::replace(computed, true));
                }
            }
        }
        self.scheduler.audit().expect("pages are not conserved");
        let seen: BTreeMap<_, _> = plan.chunks.iter().map(|chunk| (chunk.sequence, self.read(chunk))).collect();
        plan.sampling().for_each(|id| self.choose_tokens(id, &seen[&id]));
        self.scheduler.audit().expect("pages are not conserved");
    }

    /// The entries from position zero to the chunk's end.
    fn read(&mut self, chunk: &Chunk) -> Vec<u64> {
        let (end, request) = (chunk.start + chunk.tokens.len(), &self.requests[&chunk.sequence]);
        let seen = (0..end).map(|at| self.memory.pages[self.place(chunk, at)].expect("an unwritten page"));
        let (accounts, entries): (Vec<_>, _) = seen.unzip();
        assert!(accounts.iter().all(|&account| account == request.account), "read another account's page");
        assert_eq!(chunk.samples, (chunk.start + 1..=end).contains(&request.tokens.len()));
        assert_eq!(chunk.drafted, end.saturating_sub(request.tokens.len()));
        if chunk.samples && request.tokens.len() == request.prompt_len {
            let (cached, skipped) = (
                self.scheduler.progress(chunk.sequence).cached,
                request.computed.iter().filter(|&&done| !done).count(),
            );
            // A preempted request may have to compute what it first found cached.
            assert!((skipped..request.prompt_len).contains(&cached), "{cached} reported as cached, {skipped} skipped");
            self.cached += cached;
        }
        entries
    }

    /// Takes a token, and more for as long as the draft holds. Now and then it stops early, as for a late mask.
    fn choose_tokens(&mut self, id: SequenceId, seen: &[u64]) {
        let request = self.requests.get_mut(&id).unwrap();
        request.draft.clear();
        loop {
            let token = next_token(&seen[..request.tokens.len()]);
            request.tokens.push(token);
            if request.tokens.len() == request.final_len {
                assert_eq!(request.tokens, request.solo_run(), "the output differs from a solo run");
                self.requests.remove(&id);
                return self.scheduler.commit([(id, Next::Finished)]);
            }
            self.pending.extend(self.runs_ahead.then_some((id, token)));
            self.scheduler.commit([(id, if self.runs_ahead { Next::Pending(STAND_IN) } else { Next::Token(token) })]);
            let is_late = self.draft_tokens.is_none() && hash(&request.tokens).is_multiple_of(10);
            if self.scheduler.foretold(id).is_none() || is_late {
                return;
            }
            self.foretold += 1;
        }
    }

    /// Offers each sequence that samples the next tokens of its solo run, as `spoil` leaves them.
    fn draft(&mut self, plan: &mut Plan, mut spoil: impl FnMut(&mut Vec<u32>)) {
        for id in Vec::from_iter(plan.sampling()) {
            let request = self.requests.get_mut(&id).unwrap();
            request.draft = request.solo_run().split_off(request.tokens.len());
            spoil(&mut request.draft);
            self.scheduler.draft(plan, id, &request.draft);
        }
    }

    fn step(&mut self) {
        let mut plan = self.scheduler.schedule();
        if let Some(len) = self.draft_tokens {
            self.draft(&mut plan, |draft| draft.truncate(len));
        }
        self.run(&plan);
    }

    fn drain(&mut self) {
        while !self.requests.is_empty() {
            self.step();
        }
    }
}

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
