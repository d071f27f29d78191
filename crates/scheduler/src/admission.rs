//! Who holds pages: first come, first served within an account, and equal numbers between accounts.

use std::collections::{HashMap, HashSet};

use crate::sequence::Sequence;
use crate::{CacheScope, PageId, Readiness, Scheduler, SequenceId};

/// A sequence's claim to run: how many of its account's are running, and then its arrival. The lowest is the best.
type Claim = (usize, SequenceId);

impl Scheduler {
    /// Preempts until those that run can grow, and then admits. A sequence that doesn't fit yet holds up the rest.
    pub(crate) fn deal_places(&mut self) {
        while !self.has_room(None) && (self.preempt_stalled() || self.preempt_weakest(0)) {}
        while let Some((running, id)) = self.claims(|sequence| !sequence.admitted && sequence.is_ready()).min() {
            if self.fits(id) {
                self.admit(id);
            } else if !self.preempt_stalled() && !self.preempt_for(id, running + 1) {
                return self.let_idle_accounts_past(id);
            }
        }
    }

    /// Preempts one sequence, if `id` is sure to fit once no account runs more than `share`. That is more than its own
    /// runs, or two accounts would swap places for ever.
    fn preempt_for(&mut self, id: SequenceId, share: usize) -> bool {
        let mut counts = HashMap::<_, usize>::new();
        let stays = |sequence: &&Sequence| *counts.entry(sequence.scope).and_modify(|n| *n += 1).or_insert(1) <= share;
        let staying: Vec<_> = self.admitted().filter(stays).collect();
        if staying.len() == self.admitted().count() || staying.len() >= self.limits.most_running() {
            return false;
        }
        let held: HashSet<_> = staying.iter().flat_map(|sequence| &sequence.pages).collect();
        let free = self.limits.pages - held.len();
        self.could_serve(staying.iter().copied(), self.sequences.get(&id), free, |page| held.contains(&page))
            && self.preempt_weakest(share + 1)
    }

    /// While `blocked` waits for older sequences anyway, other accounts that run nothing may each start their oldest.
    fn let_idle_accounts_past(&mut self, blocked: SequenceId) {
        if !self.sequences.range(..blocked).any(|(_, sequence)| sequence.admitted) {
            return;
        }
        let mut served: HashSet<_> =
            self.admitted().chain(self.sequences.get(&blocked)).map(|sequence| sequence.scope).collect();
        let firsts = self.sequences.iter().filter(|(_, sequence)| sequence.is_ready() && served.insert(sequence.scope));
        for id in firsts.map(|(&id, _)| id).collect::<Vec<_>>() {
            if self.fits(id) {
                self.admit(id);
            }
        }
    }

    fn fits(&self, id: SequenceId) -> bool {
        self.admitted().count() < self.limits.most_running() && self.has_room(self.sequences.get(&id))
    }

    fn admit(&mut self, id: SequenceId) {
        self.mark_forks(id);
        self.sequences.entry(id).and_modify(|sequence| {
            sequence.admitted = true;
            sequence.catch_up(&mut self.pools);
        });
    }

    fn claims(&self, among: impl Fn(&Sequence) -> bool) -> impl Iterator<Item = Claim> {
        let mut running: HashMap<CacheScope, usize> = HashMap::new();
        self.admitted().for_each(|sequence| *running.entry(sequence.scope).or_default() += 1);
        let sequences = self.sequences.iter().filter(move |(_, sequence)| among(sequence));
        sequences.map(move |(&id, sequence)| (running.get(&sequence.scope).copied().unwrap_or(0), id))
    }

    fn admitted(&self) -> impl Iterator<Item = &Sequence> + Clone {
        self.sequences.values().filter(|sequence| sequence.admitted)
    }

    /// Whether the pools can promise what the admitted sequences and a newcomer need for their known tokens. While
    /// they can, planning can't fail. Pages are counted, not taken, so a prefix that turns out shared evicts nothing.
    fn has_room(&self, newcomer: Option<&Sequence>) -> bool {
        let pages = &self.pools.pages;
        self.could_serve(self.admitted(), newcomer, pages.available(), |page| pages.is_held(page))
    }

    fn could_serve<'a>(
        &self,
        running: impl Iterator<Item = &'a Sequence> + Clone,
        newcomer: Option<&'a Sequence>,
        free_pages: usize,
        is_held: impl Fn(PageId) -> bool,
    ) -> bool {
        let all = running.chain(newcomer);
        let skippable = newcomer.map_or(&[][..], |newcomer| newcomer.skippable(&self.pools));
        let shared =
            skippable.iter().filter_map(|key| self.pools.pages.find(key)).filter(|&page| is_held(page)).count();
        all.clone().map(Sequence::pages_lacking).sum::<usize>() - shared <= free_pages
            && self.limits.window_pages_needed(all.map(Sequence::len)) <= self.limits.window_pages
    }

    /// Makes landmarks of where a newcomer parts from what is cached, and from its closest kin among those running.
    /// Whichever of those gets there first then leaves a snapshot for the rest.
    fn mark_forks(&mut self, id: SequenceId) {
        let Some(newcomer) = self.sequences.get(&id).filter(|_| self.limits.slots > 0 || self.limits.window.is_some())
        else {
            return;
        };
        let running = self.sequences.iter().filter(|(_, other)| other.admitted);
        let forks: Vec<_> = running.map(|(&other_id, other)| (other_id, newcomer.fork_from(other))).collect();
        let closest = forks.iter().map(|&(_, fork)| fork).max().unwrap_or(0);
        let own = [(id, closest), (id, newcomer.cached_boundary(&self.pools.pages))];
        for (id, boundary) in forks.into_iter().filter(|&(_, fork)| fork == closest).chain(own) {
            self.sequences.entry(id).and_modify(|sequence| _ = sequence.recent.landmarks.insert(boundary));
        }
    }

    fn preempt_stalled(&mut self) -> bool {
        let stalled = self.sequences.values_mut().rfind(|s| s.admitted && s.readiness == Readiness::Stalled);
        stalled.map(|sequence| sequence.evict(&mut self.pools)).is_some()
    }

    /// Preempts the youngest sequence of the account that runs the most, if that is at least `running`.
    fn preempt_weakest(&mut self, running: usize) -> bool {
        let weakest = self.claims(|sequence| sequence.admitted).max().filter(|claim| claim.0 >= running);
        let sequence = weakest.and_then(|(_, id)| self.sequences.get_mut(&id));
        sequence.map(|sequence| sequence.evict(&mut self.pools)).is_some()
    }
}
