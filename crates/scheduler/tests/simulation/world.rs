//! Runs plans as an engine would, and checks everything that they read.

use std::collections::BTreeMap;

use tallow_scheduler::{CacheScope, Chunk, Limits, Next, Plan, Scheduler, SequenceId};

use crate::fake_model::{Memory, Request, STAND_IN, entry, hash, next_token};

pub struct World {
    pub limits: Limits,
    pub scheduler: Scheduler,
    pub memory: Memory,
    pub requests: BTreeMap<SequenceId, Request>,
    pub tokens_computed: usize,
    pub recomputed: usize,
    pub cached: usize,
    /// Tokens that were chosen from a draft's rows.
    pub foretold: usize,
    /// Whether the scheduler learns a step's tokens only once it has planned the next.
    pub runs_ahead: bool,
    pub pending: BTreeMap<SequenceId, u32>,
    /// The length of the drafts, all of them right, that [`Self::step`] adds.
    pub draft_tokens: Option<usize>,
}

impl World {
    pub fn new(limits: Limits) -> Self {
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

    pub fn add(&mut self, request: Request) -> SequenceId {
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

    pub fn resolve(&mut self) -> BTreeMap<SequenceId, u32> {
        self.pending.iter().for_each(|(&id, &token)| self.scheduler.resolve(id, token));
        std::mem::take(&mut self.pending)
    }

    /// Stores the whole step and then reads it, as attention does.
    pub fn run(&mut self, plan: &Plan) {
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
    pub fn draft(&mut self, plan: &mut Plan, mut spoil: impl FnMut(&mut Vec<u32>)) {
        for id in Vec::from_iter(plan.sampling()) {
            let request = self.requests.get_mut(&id).unwrap();
            request.draft = request.solo_run().split_off(request.tokens.len());
            spoil(&mut request.draft);
            self.scheduler.draft(plan, id, &request.draft);
        }
    }

    pub fn step(&mut self) {
        let mut plan = self.scheduler.schedule();
        if let Some(len) = self.draft_tokens {
            self.draft(&mut plan, |draft| draft.truncate(len));
        }
        self.run(&plan);
    }

    pub fn drain(&mut self) {
        while !self.requests.is_empty() {
            self.step();
        }
    }
}
