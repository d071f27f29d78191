//! The sequences, and the calls that move them on.

use std::collections::BTreeMap;

use crate::pages::Pools;
use crate::sequence::Sequence;
use crate::{CacheScope, Limits, Mark, Next, Plan, Progress, Readiness, SequenceId, sharing};

/// A prompt is empty, or more than the whole pool could hold.
#[derive(Debug, PartialEq, Eq)]
pub struct DoesNotFit;

/// Steps alternate: [`Self::schedule`], run the plan, then [`Self::commit`] it or [`Self::discard_step`].
pub struct Scheduler {
    pub(crate) limits: Limits,
    pub(crate) pools: Pools,
    pub(crate) sequences: BTreeMap<SequenceId, Sequence>,
    arrivals: u64,
    prompt_tokens: usize,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { limits, pools: Pools::new(limits), sequences: BTreeMap::new(), arrivals: 0, prompt_tokens: usize::MAX }
    }

    pub fn add(&mut self, scope: CacheScope, prompt: Vec<u32>) -> Result<SequenceId, DoesNotFit> {
        self.add_marked(scope, prompt, Vec::new())
    }

    pub fn add_marked(
        &mut self,
        scope: CacheScope,
        prompt: Vec<u32>,
        marks: Vec<Mark>,
    ) -> Result<SequenceId, DoesNotFit> {
        if !(1..=self.limits.pool_tokens()).contains(&prompt.len()) {
            return Err(DoesNotFit);
        }
        self.arrivals += 1;
        let id = SequenceId(self.arrivals);
        self.sequences.insert(id, Sequence::new(scope, prompt, marks, self.limits));
        Ok(id)
    }

    pub fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.evict(&mut self.pools);
        }
    }

    pub fn set_readiness(&mut self, id: SequenceId, readiness: Readiness) {
        self.sequences.entry(id).and_modify(|sequence| sequence.readiness = readiness);
    }

    /// The inputs before `position` are not at hand, so the sequence sits steps out unless the cache takes it that far.
    pub fn set_floor(&mut self, id: SequenceId, position: usize) {
        self.sequences.entry(id).and_modify(|sequence| sequence.floor = position);
    }

    /// The position that it will compute next. `None` while it waits for a place.
    pub fn position(&self, id: SequenceId) -> Option<usize> {
        self.sequences.get(&id).filter(|sequence| sequence.admitted).map(|sequence| sequence.computed)
    }

    /// How far the sequence has come once the planned step has run.
    pub fn progress(&self, id: SequenceId) -> Progress {
        let of = |sequence: &Sequence| Progress { reached: sequence.reached, cached: sequence.cached_tokens };
        self.sequences.get(&id).map(of).unwrap_or_default()
    }

    /// The share of the pages that sequences hold, in the fuller pool. What is only cached counts as free.
    pub fn cache_usage(&self) -> f64 {
        self.pools.pages.held_share().max(self.pools.windows.held_share())
    }

    /// Plans the next step. It is empty only if no sequence is ready and past its floor, or those that are wait for one
    /// that soon will be.
    pub fn schedule(&mut self) -> Plan {
        for sequence in self.sequences.values_mut() {
            // The last known token is computed afresh, for its logits.
            sequence.settle_draft(1, &mut self.pools);
            sequence.slide(&mut self.pools);
        }
        self.deal_places();
        let mut members = Vec::new();
        for (&id, sequence) in
            self.sequences.iter_mut().filter(|(_, sequence)| sequence.admitted && sequence.is_ready())
        {
            if sequence.computed < sequence.floor {
                sequence.catch_up(&mut self.pools);
            }
            members.extend((sequence.computed >= sequence.floor).then_some((id, sequence)));
        }
        sharing::plan(members.into_iter(), self.limits.step_tokens, self.prompt_tokens, &mut self.pools)
    }

    /// From now on, a step has at most this many tokens besides its decodes, or one for each account.
    pub fn limit_prompt_tokens(&mut self, tokens: usize) {
        self.prompt_tokens = tokens.max(1);
    }

    /// Adds to the plan just made a guess at the next tokens of a sequence that samples in it, as far as there is
    /// room. What turns out right, as tokens are committed or added, is not computed again.
    pub fn draft(&mut self, plan: &mut Plan, id: SequenceId, tokens: &[u32]) {
        let room = if self.can_spare_slot() { self.limits.step_tokens - plan.tokens() } else { 0 };
        let last = plan.chunks.iter_mut().find(|chunk| chunk.sequence == id && chunk.samples);
        if let Some((last, sequence)) = last.zip(self.sequences.get_mut(&id)) {
            // A chunk of its own goes last, as its slot may be a snapshot that another chunk reads.
            let own = sequence.draft(&tokens[..tokens.len().min(room)], last, &mut self.pools);
            plan.chunks.extend(own);
        }
    }

    /// A draft may push out a snapshot only while each sequence that runs could still keep its two.
    fn can_spare_slot(&self) -> bool {
        let wanted = |sequence: &Sequence| {
            Limits::SLOTS_PER_SEQUENCE * usize::from(sequence.admitted) + sequence.draft.slot.iter().len()
        };
        self.limits.slots == 0 || self.sequences.values().map(wanted).sum::<usize>() < self.limits.slots
    }

    /// How many tokens a sequence has gained since it sampled, if its draft had them all. The step's logits for the
    /// last of those are then the ones to go on from.
    pub fn foretold(&self, id: SequenceId) -> Option<usize> {
        self.sequences.get(&id)?.foretold()
    }

    /// Takes the result of every chunk that sampled. A sequence must finish before it outgrows the pool.
    pub fn commit(&mut self, results: impl IntoIterator<Item = (SequenceId, Next)>) {
        for (id, next) in results {
            match (next, self.sequences.get_mut(&id)) {
                (Next::Token(token), Some(sequence)) if sequence.len() < self.limits.pool_tokens() => {
                    sequence.push(token)
                }
                (Next::Pending(stand_in), Some(sequence)) if sequence.len() < self.limits.pool_tokens() => {
                    sequence.push_pending(stand_in)
                }
                _ => self.remove(id),
            }
        }
    }

    /// Gives the token that was pending. That or [`Self::remove`] must come before a second step is planned.
    pub fn resolve(&mut self, id: SequenceId, token: u32) {
        self.sequences.entry(id).and_modify(|sequence| sequence.resolve(token, &mut self.pools));
    }

    /// Adds tokens that are known without sampling, once the step has run. They must leave the sequence within the pool.
    pub fn extend(&mut self, id: SequenceId, tokens: &[u32]) {
        self.sequences.entry(id).and_modify(|sequence| tokens.iter().for_each(|&token| sequence.push(token)));
    }

    /// The step failed part way, so no page can be trusted: every sequence will be computed afresh.
    pub fn discard_step(&mut self) {
        self.sequences.values_mut().for_each(|sequence| sequence.evict(&mut self.pools));
        self.pools = Pools::new(self.limits);
    }

    /// Checks that every page and slot is accounted for exactly once.
    pub fn audit(&self) -> Result<(), String> {
        let all = || self.sequences.values();
        self.pools.pages.audit(all().flat_map(|sequence| sequence.pages.iter().copied()))?;
        self.pools.windows.audit(all().flat_map(|sequence| sequence.recent.window.iter().copied()))?;
        self.pools.slots.audit(all().flat_map(|sequence| [sequence.recent.slot, sequence.draft.slot]).flatten())
    }
}
