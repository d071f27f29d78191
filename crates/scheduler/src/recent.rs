//! A sequence's hold on state that covers only its recent past: a window of pages, and a slot.
//!
//! Unlike full pages, these let a sequence resume only at some *boundaries*, counted in pages: those that have their
//! window and a snapshot cached. The boundaries likely to be wanted again are *landmarks*, and are kept longest.
//!
//! A snapshot is a slot that has been published, and so is never written again: its sequence reads from it and writes
//! to another. Taking one costs nothing, and they are evicted like pages.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use crate::key::PageKey;
use crate::pages::Pools;
use crate::{Chunk, Limits, PageId};

pub struct Recent {
    limits: Limits,
    pub window: VecDeque<PageId>,
    /// The pages that have left the window.
    skipped: usize,
    pub slot: Option<PageId>,
    pub landmarks: BTreeSet<usize>,
    /// The boundary of the latest snapshot, which the next replaces. The last of all is the answer's end.
    latest: Option<usize>,
}

impl Recent {
    pub fn new(limits: Limits, prompt_tokens: usize) -> Self {
        // A template may render the last few tokens of a prompt otherwise once the answer follows them.
        let prompt_end = prompt_tokens.saturating_sub(1 + limits.page_tokens / 2) / limits.page_tokens;
        Self { limits, window: VecDeque::new(), skipped: 0, slot: None, landmarks: [prompt_end].into(), latest: None }
    }

    /// The window pages that a sequence needs at `boundary`.
    fn window_at(&self, boundary: usize) -> Range<usize> {
        boundary.saturating_sub(self.limits.reach().unwrap_or(0))..boundary
    }

    /// Whether all of it is cached at the end of `keys`.
    pub fn can_resume(&self, keys: &[PageKey], pools: &Pools) -> bool {
        (self.limits.slots == 0 || keys.last().and_then(|key| pools.slots.find(key)).is_some())
            && keys[self.window_at(keys.len())].iter().rev().all(|key| pools.windows.find(key).is_some())
    }

    /// Gives up what it holds for what [`Self::can_resume`] found.
    pub fn resume(&mut self, keys: &[PageKey], pools: &mut Pools) {
        self.release(pools);
        let window = self.window_at(keys.len());
        self.skipped = window.start;
        self.window.extend(keys[window].iter().filter_map(|key| pools.windows.share(key)));
        self.slot = keys.last().and_then(|key| pools.slots.share(key));
        self.landmarks.insert(keys.len());
    }

    pub fn release(&mut self, pools: &mut Pools) {
        pools.windows.release(self.window.drain(..));
        pools.slots.release(self.slot.take().into_iter());
        self.skipped = 0;
    }

    /// Between steps, gives back the pages that are out of the window at `boundary`.
    pub fn slide(&mut self, boundary: usize, pools: &mut Pools) {
        let (first, reach) = (self.window_at(boundary).start, self.limits.reach().unwrap_or(0));
        while self.skipped < first
            && let Some(page) = self.window.pop_front()
        {
            self.skipped += 1;
            pools.windows.release([page].into_iter());
            // Otherwise one long prompt would push every other conversation's window out of the cache.
            if self.landmarks.range(self.skipped..self.skipped + reach).next().is_none() {
                pools.windows.evict_soon(page);
            }
        }
    }

    /// Where a chunk over `positions` must stop, so that its slot can become a snapshot.
    pub fn next_stop(&self, positions: Range<usize>) -> usize {
        let (start, last) = (positions.start / self.limits.page_tokens, positions.end / self.limits.page_tokens);
        if self.limits.slots == 0 || start == last {
            return positions.end;
        }
        self.landmarks.range(start + 1..last).next().unwrap_or(&last) * self.limits.page_tokens
    }

    /// Finds the window pages and the slot for `chunk`.
    pub fn place(&mut self, chunk: &mut Chunk, pools: &mut Pools) {
        self.place_window(chunk, pools);
        if self.limits.slots > 0 {
            let before = self.slot;
            // Chunks take effect in order, so a later one may have the snapshot's slot. So may this one, if it must.
            pools.slots.release(self.slot.take_if(|&mut slot| pools.slots.is_published(slot)).into_iter());
            let after = *self.slot.get_or_insert_with(|| pools.slots.take_promised());
            (chunk.slot_before, chunk.slot_after) = (before.unwrap_or(after), after);
        }
    }

    pub fn place_window(&mut self, chunk: &mut Chunk, pools: &mut Pools) {
        if self.limits.window.is_some() {
            let pages = (chunk.start + chunk.tokens.len()).div_ceil(self.limits.page_tokens);
            self.window.resize_with(pages - self.skipped, || pools.windows.take_promised());
            (chunk.skipped_window_pages, chunk.window_pages) = (self.skipped, self.window.clone().into());
        }
    }

    /// Gives back the window pages that a draft took past `end`.
    pub fn end_window_at(&mut self, end: usize, pools: &mut Pools) {
        if self.limits.window.is_some() {
            pools.windows.release(self.window.drain(end.div_ceil(self.limits.page_tokens) - self.skipped..));
        }
    }

    /// The longest draft from position `start` on. One in a slot stops at the next boundary, for its snapshot.
    pub fn room_for_draft(&self, start: usize, pools: &Pools) -> usize {
        let (size, pages) = (self.limits.page_tokens, self.skipped + self.window.len() + pools.windows.available());
        let in_window = self.limits.window.map_or(usize::MAX, |_| pages * size - start);
        in_window.min(self.slot.map_or(usize::MAX, |_| pools.slots.available().min(1) * (size - start % size)))
    }

    /// Publishes the window pages that a chunk has `filled`, and its slot if it `end`s with the last of them.
    pub fn publish(&mut self, filled: Range<usize>, end: usize, keys: &[PageKey], pools: &mut Pools) {
        if self.limits.window.is_some() {
            filled.clone().for_each(|page| pools.windows.publish(self.window[page - self.skipped], keys[page]));
        }
        if let Some(slot) = self.slot.filter(|_| filled.end * self.limits.page_tokens == end) {
            self.snapshot(slot, &keys[..filled.end], pools);
        }
    }

    fn snapshot(&mut self, slot: PageId, keys: &[PageKey], pools: &mut Pools) {
        let Some(&key) = keys.last().filter(|key| pools.slots.find(key).is_none()) else { return };
        pools.slots.publish(slot, key);
        let earlier = self.latest.replace(keys.len()).filter(|&earlier| earlier < keys.len());
        if let Some(earlier) = earlier.filter(|earlier| !self.landmarks.contains(earlier)) {
            pools.slots.forget(&keys[earlier - 1]);
        }
    }
}
