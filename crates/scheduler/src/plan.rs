//! The plain data that passes between the scheduler and whoever runs its steps.

pub type PageId = u32;

/// Lower ids arrived earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(crate) u64);

/// One step. A chunk may read pages that another chunk of the same step fills, or a slot that an earlier one leaves.
/// A sequence may have several chunks, in the order of their positions.
#[derive(Debug, Default)]
pub struct Plan {
    pub chunks: Vec<Chunk>,
}

impl Plan {
    pub fn tokens(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.tokens.len()).sum()
    }

    /// The sequences that choose a token, in the order of their logits.
    pub fn sampling(&self) -> impl Iterator<Item = SequenceId> {
        self.chunks.iter().filter(|chunk| chunk.samples).map(|chunk| chunk.sequence)
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// The sequence's pages, from position zero through the last token.
    pub pages: Vec<PageId>,
    /// Its window pages, which start `skipped_window_pages` into the sequence.
    pub window_pages: Vec<PageId>,
    pub skipped_window_pages: usize,
    /// The slot with its state at `start`, unless that is zero.
    pub slot_before: PageId,
    /// The slot to leave its state in, which may be the same.
    pub slot_after: PageId,
    /// Whether the chunk reaches the last known token, so that the next one can be chosen.
    pub samples: bool,
    /// How many of the tokens, at the end, are a draft. The logits of each are wanted too.
    pub drafted: usize,
}

impl Chunk {
    /// How many of its last tokens give logits.
    pub fn logits(&self) -> usize {
        usize::from(self.samples) + self.drafted
    }

    /// Whether it is a draft of which nothing is kept unless all is right.
    pub fn is_all_or_nothing(&self) -> bool {
        self.drafted > 0 && !self.samples
    }
}

/// What became of a sequence whose chunk sampled.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Token(u32),
    /// The step is still running. The next may be planned meanwhile, with this in place of the token.
    Pending(u32),
    Finished,
}

/// Whether a sequence's owner can take another token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// It sits steps out, and keeps its place.
    Soon,
    /// It sits steps out, and is the first to lose its pages.
    Stalled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Tokens that have been computed or found in the cache. Those computed again after a preemption count once.
    pub reached: usize,
    /// Those of the prompt that were found.
    pub cached: usize,
}
