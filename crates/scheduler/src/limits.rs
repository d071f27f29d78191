//! What the scheduler has to deal out.

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pages: usize,
    pub page_tokens: usize,
    /// Tokens computed in one step, over all sequences.
    pub step_tokens: usize,
    /// Sequences that hold pages at once. Below `step_tokens`, so that decoding alone never fills a step.
    pub running: usize,
    /// How many of the latest positions sliding layers attend to, if there are any.
    pub window: Option<usize>,
    /// The pages for those layers: at least [`Self::window_pages_for`] one sequence.
    pub window_pages: usize,
    /// Slots for recurrent state, or zero if the model has none. Those that no sequence runs in keep snapshots.
    pub slots: usize,
}

impl Limits {
    /// One to run in, and snapshots at the ends of the prompt and of the answer.
    pub const SLOTS_PER_SEQUENCE: usize = 3;

    /// For a model in which every layer keeps every position.
    pub const fn paged(pages: usize, page_tokens: usize, step_tokens: usize, running: usize) -> Self {
        Self { pages, page_tokens, step_tokens, running, window: None, window_pages: 0, slots: 0 }
    }

    /// The longest that a sequence can grow.
    pub fn pool_tokens(&self) -> usize {
        self.pages * self.page_tokens
    }

    /// The window pages with which this many sequences of any length can run.
    pub fn window_pages_for(&self, sequences: usize) -> usize {
        let [none, one] = [0, 1].map(|count| self.window_pages_needed(std::iter::repeat_n(self.pool_tokens(), count)));
        none + sequences * (one - none)
    }

    /// The most window pages that sequences of these lengths hold during a step, if they share none: each its window
    /// and the pages at the two ends of its chunk, and all of them together the pages in between.
    pub(crate) fn window_pages_needed(&self, lengths: impl Iterator<Item = usize>) -> usize {
        let Some(reach) = self.reach() else { return 0 };
        let own: usize = lengths.map(|len| len.div_ceil(self.page_tokens).min(reach + 2)).sum();
        own + self.step_tokens / self.page_tokens
    }

    /// How many pages before its own a position's window can reach into.
    pub(crate) fn reach(&self) -> Option<usize> {
        self.window.map(|window| window.saturating_sub(1).div_ceil(self.page_tokens))
    }

    pub(crate) fn most_running(&self) -> usize {
        if self.slots > 0 { self.running.min(self.slots) } else { self.running }
    }
}
