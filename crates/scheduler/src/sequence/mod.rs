//! One sequence's tokens, and the pages that hold those computed so far.

mod draft;

use std::ops::Range;

use self::draft::Draft;
use crate::key::PageKey;
use crate::pages::{PagePool, Pools};
use crate::recent::Recent;
use crate::{CacheScope, Chunk, Limits, Mark, PageId, Readiness, SequenceId};

pub struct Sequence {
    pub scope: CacheScope,
    page_tokens: usize,
    tokens: Vec<u32>,
    prompt_tokens: usize,
    marks: Vec<Mark>,
    /// It can compute nothing before this position, and may only find it in the cache.
    pub floor: usize,
    pub draft: Draft,
    /// A key for each page's worth of `tokens`, but for one that ends in a pending token.
    keys: Vec<PageKey>,
    /// Tokens that are in `pages`, or will be once the step just planned has run.
    pub computed: usize,
    pub pages: Vec<PageId>,
    pub recent: Recent,
    /// Whether the pages for all known tokens are promised to it.
    pub admitted: bool,
    pub readiness: Readiness,
    /// The furthest that `computed` has been: ground regained after a preemption is not a cache hit.
    pub reached: usize,
    pub cached_tokens: usize,
}

impl Sequence {
    pub fn new(scope: CacheScope, prompt: Vec<u32>, marks: Vec<Mark>, limits: Limits) -> Self {
        let (keys, pages, draft) = Default::default();
        let mut sequence = Self {
            scope,
            page_tokens: limits.page_tokens,
            recent: Recent::new(limits, prompt.len()),
            prompt_tokens: prompt.len(),
            tokens: prompt,
            marks,
            floor: 0,
            draft,
            keys,
            computed: 0,
            pages,
            admitted: false,
            readiness: Readiness::Ready,
            reached: 0,
            cached_tokens: 0,
        };
        sequence.extend_keys();
        sequence
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.extend_keys();
    }

    pub fn push_pending(&mut self, stand_in: u32) {
        self.tokens.push(stand_in);
    }

    /// A page that the pending token was planned to fill has had no key, and is published only now.
    pub fn resolve(&mut self, token: u32, pools: &mut Pools) {
        self.tokens.pop();
        self.push(token);
        if self.gap() == 0 && self.len().is_multiple_of(self.page_tokens) {
            self.publish(self.len() - 1..self.len(), pools);
        }
    }

    /// Publishes the pages that computing `positions` completes, and the state at their end.
    fn publish(&mut self, positions: Range<usize>, pools: &mut Pools) {
        let filled = positions.start / self.page_tokens..self.keys.len().min(positions.end / self.page_tokens);
        filled.clone().for_each(|page| pools.pages.publish(self.pages[page], self.keys[page]));
        self.recent.publish(filled, positions.end, &self.keys, pools);
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    fn extend_keys(&mut self) {
        for page in self.tokens[self.keys.len() * self.page_tokens..].chunks_exact(self.page_tokens) {
            let key = self.keys.last().unwrap_or(&self.scope.root()).followed_by(page);
            let marks = self.marks.iter().filter(|(position, _)| position / self.page_tokens == self.keys.len());
            self.keys.push(marks.fold(key, PageKey::holding));
        }
    }

    /// Tokens known but not computed.
    pub fn gap(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The pages that closing the gap would take, if none were cached.
    pub fn pages_lacking(&self) -> usize {
        self.tokens.len().div_ceil(self.page_tokens) - self.pages.len()
    }

    /// The keys of the pages that it could take from the cache. The last token is always left to compute, for its logits.
    fn reusable_keys(&self) -> &[PageKey] {
        &self.keys[..(self.tokens.len() - 1) / self.page_tokens]
    }

    /// The boundary that it is at, or has last passed.
    fn boundary(&self) -> usize {
        self.computed / self.page_tokens
    }

    /// The boundary that the cached pages lead on to.
    pub fn cached_boundary(&self, pool: &PagePool) -> usize {
        let ahead = self.reusable_keys().iter().skip(self.boundary());
        self.boundary() + ahead.take_while(|key| pool.find(key).is_some()).count()
    }

    /// The keys from here to the furthest boundary that every layer can resume at.
    pub fn skippable(&self, pools: &Pools) -> &[PageKey] {
        let mut ahead = self.boundary() + 1..=self.cached_boundary(&pools.pages);
        ahead
            .rfind(|&end| self.recent.can_resume(&self.keys[..end], pools))
            .map_or(&[], |end| &self.keys[self.boundary()..end])
    }

    /// The last boundary before it parts from `other`.
    pub fn fork_from(&self, other: &Self) -> usize {
        self.reusable_keys().iter().zip(&other.keys).take_while(|(own, other)| own == other).count()
    }

    /// Skips ahead over whatever others have computed, or are about to in this step.
    pub fn catch_up(&mut self, pools: &mut Pools) {
        let skipped = self.boundary()..self.boundary() + self.skippable(pools).len();
        if skipped.is_empty() {
            return;
        }
        pools.pages.release(self.pages.drain(skipped.start..));
        self.pages.extend(self.keys[skipped.clone()].iter().filter_map(|key| pools.pages.share(key)));
        self.recent.resume(&self.keys[..skipped.end], pools);
        self.computed = skipped.end * self.page_tokens;
        self.cached_tokens += self.computed.min(self.prompt_tokens).saturating_sub(self.reached);
        self.reached = self.reached.max(self.computed);
    }

    /// Plans the next `count` tokens. Pages that they fill are published at once, for later chunks of the same step.
    pub fn advance(&mut self, id: SequenceId, count: usize, pools: &mut Pools, chunks: &mut Vec<Chunk>) {
        let goal = self.computed + count;
        while self.computed < goal {
            let (start, end) = (self.computed, self.recent.next_stop(self.computed..goal));
            self.pages.resize_with(end.div_ceil(self.page_tokens), || pools.pages.take_promised());
            (self.computed, self.reached) = (end, self.reached.max(end));
            let mut chunk = Chunk {
                sequence: id,
                start,
                tokens: self.tokens[start..end].to_vec(),
                pages: self.pages.clone(),
                window_pages: Vec::new(),
                skipped_window_pages: 0,
                slot_before: 0,
                slot_after: 0,
                samples: self.gap() == 0,
                drafted: 0,
            };
            self.recent.place(&mut chunk, pools);
            self.publish(start..end, pools);
            chunks.push(chunk);
        }
    }

    pub fn slide(&mut self, pools: &mut Pools) {
        self.recent.slide(self.boundary(), pools);
    }

    /// Gives up its pages. The full ones stay cached for as long as nobody needs the room.
    pub fn evict(&mut self, pools: &mut Pools) {
        self.settle_draft(0, pools);
        pools.pages.release(self.pages.drain(..));
        self.recent.release(pools);
        (self.computed, self.admitted) = (0, false);
    }
}
