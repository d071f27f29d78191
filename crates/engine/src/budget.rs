//! How a model's cache is split between pages, window pages and slots.

use tallow_kernels::{Backend, Capacity, PAGE_TOKENS};
use tallow_model::Footprint;
use tallow_scheduler::Limits;

/// On a CPU, enough rows to keep the arithmetic busy, and few enough that streams keep moving beside a long prompt.
const STEP_TOKENS: usize = 288;
pub(crate) const RUNNING_SEQUENCES: usize = 128;
/// One at the end of the prompt, and one at that of the answer.
const WINDOWS_PER_SEAT: usize = 2;
const MOST_SEATS: usize = 1 << 16;
const MOST_PAGES: usize = u32::MAX as usize;

/// Pages for a number of tokens, and *seats*: windows and slots for one conversation, running or cached.
/// The seats get as much memory as the pages, though there are always two.
#[derive(Clone, Copy, Debug)]
pub struct CachePlan {
    footprint: Footprint,
    pub(crate) limits: Limits,
}

impl CachePlan {
    pub fn new(footprint: Footprint, tokens: usize, backend: &dyn Backend) -> Self {
        let Footprint { page_bytes, window_page_bytes, slot_bytes, window } = footprint;
        let pages = (tokens / PAGE_TOKENS).min(MOST_PAGES);
        let mut limits =
            Limits { window, ..Limits::paged(pages, PAGE_TOKENS, step_tokens(backend), RUNNING_SEQUENCES) };
        let window_pages = limits.window_pages_for(1) - limits.window_pages_for(0);
        let seat_bytes = WINDOWS_PER_SEAT * window_pages * window_page_bytes + Limits::SLOTS_PER_SEQUENCE * slot_bytes;
        let seats = (pages.saturating_mul(page_bytes) / seat_bytes.max(1)).clamp(2, MOST_SEATS);

        // Where every layer slides, the window pages are the whole cache.
        let all_tokens = window.map_or(0, |_| pages + limits.window_pages_for(0));
        limits.window_pages = if page_bytes == 0 {
            all_tokens
        } else {
            limits.window_pages_for(WINDOWS_PER_SEAT * seats).min(all_tokens)
        };
        if slot_bytes > 0 {
            limits.slots = Limits::SLOTS_PER_SEQUENCE * seats;
            limits.running = limits.running.min(seats);
        }
        Self { footprint, limits }
    }

    /// The most tokens that each of these models can cache, with `bytes` between them.
    pub fn tokens_within(footprints: &[Footprint], bytes: u64, backend: &dyn Backend) -> usize {
        let fits = |pages: usize| {
            let mut sizes =
                footprints.iter().map(|&footprint| Self::new(footprint, pages * PAGE_TOKENS, backend).bytes());
            sizes.try_fold(bytes, u64::checked_sub).is_some()
        };
        let bits = (0..MOST_PAGES.count_ones()).rev().map(|bit| 1 << bit);
        PAGE_TOKENS * bits.fold(0, |pages, bit| if fits(pages | bit) { pages | bit } else { pages })
    }

    pub fn capacity(&self) -> Capacity {
        let Limits { pages, window_pages, slots, .. } = self.limits;
        Capacity { pages, window_pages, slots }
    }

    pub fn bytes(&self) -> u64 {
        self.footprint.bytes(self.capacity())
    }

    /// How many long sequences can run at once, if their pages fit.
    pub fn sequences(&self) -> usize {
        let fit = |&sequences: &usize| self.limits.window_pages_for(sequences) <= self.limits.window_pages;
        (1..=self.limits.running).take_while(fit).count()
    }
}

pub(crate) fn step_tokens(backend: &dyn Backend) -> usize {
    backend.accelerator().map_or(STEP_TOKENS, |device| device.step_tokens())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_nearly_spent_and_never_exceeded() {
        let backend = tallow_kernels::Reference::new(candle_core::Device::Cpu);
        let plain = Footprint { page_bytes: 700_000, ..Footprint::default() };
        let sliding = Footprint { window_page_bytes: 2_000_000, window: Some(512), ..plain };
        let recurrent = Footprint { slot_bytes: 50_000_000, ..plain };
        let all = [plain, sliding, recurrent, Footprint { page_bytes: 0, ..sliding }];
        for (footprints, budget) in all.chunks(1).chain([&all[..]]).flat_map(|set| [(set, 4 << 30), (set, 900 << 30)]) {
            let tokens = CachePlan::tokens_within(footprints, budget, &backend);
            let plans = footprints.iter().map(|&footprint| CachePlan::new(footprint, tokens, &backend));
            let spent: u64 = plans.inspect(|plan| assert!(plan.sequences() >= 2)).map(|plan| plan.bytes()).sum();
            assert!((budget / 10 * 9..=budget).contains(&spent), "{spent} of {budget} for {footprints:?}");
        }
        assert_eq!(CachePlan::tokens_within(&[recurrent], 200_000_000, &backend), 0);
    }
}
