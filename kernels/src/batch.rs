//! One step's work: consecutive tokens from each of several sequences, laid end to end as rows.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{Device, Result, Tensor};

use crate::{RowOps, Rows};

/// Positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    logit_rows: Vec<u32>,
    /// Embeddings that replace those of some tokens, each with its first row.
    embedded: Vec<(usize, Tensor)>,
    /// Differs between batches that may differ, so that layers can share what they work out from one.
    pub(crate) id: u64,
}

/// Consecutive positions of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub start: usize,
    pub place: Place,
}

/// Where a span's sequence keeps its state.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// From position zero through the last row.
    pub pages: PageTable,
    /// From the start of the first row's window through the last row.
    pub window_pages: PageTable,
    pub slot_before: u32,
    pub slot_after: u32,
}

/// Consecutive pages of a sequence.
#[derive(Clone, Debug, Default)]
pub struct PageTable {
    /// How many of the sequence's pages come before these.
    pub skipped: usize,
    pub ids: Vec<u32>,
}

impl Place {
    /// For a sequence that keeps all of its pages, under the same ids in both pools, and never changes slots.
    pub fn fixed(pages: impl IntoIterator<Item = u32>, slot: u32) -> Self {
        let pages = PageTable { skipped: 0, ids: pages.into_iter().collect() };
        Self { window_pages: pages.clone(), pages, slot_before: slot, slot_after: slot }
    }
}

impl PageTable {
    /// The page that holds `position`, and the place within it.
    pub fn locate(&self, position: usize) -> (usize, usize) {
        (self.ids[position / PAGE_TOKENS - self.skipped] as usize, position % PAGE_TOKENS)
    }

    /// The pages that hold `positions`.
    pub(crate) fn holding(&self, positions: Range<usize>) -> &[u32] {
        &self.ids[positions.start / PAGE_TOKENS - self.skipped..positions.end.div_ceil(PAGE_TOKENS) - self.skipped]
    }
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.rows.len()
    }

    /// Each row with its position.
    pub fn placed_rows(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.rows.clone().zip(self.positions())
    }

    /// The positions that end a run, when the sequence is cut into runs of `run`.
    pub fn run_ends(&self, run: usize) -> impl Iterator<Item = usize> + use<> {
        (self.start / run..self.positions().end / run).map(move |index| (index + 1) * run - 1)
    }

    /// The pages of a layer that has this window, or none.
    pub(crate) fn table(&self, window: Option<usize>) -> &PageTable {
        if window.is_some() { &self.place.window_pages } else { &self.place.pages }
    }
}

/// The positions that a row at `position` attends to.
pub(crate) fn visible(position: usize, window: Option<usize>) -> Range<usize> {
    window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

impl Batch {
    /// Adds a sequence's tokens from position `start` on, and asks for the logits of the last `logits` of them.
    pub fn push(&mut self, tokens: &[u32], start: usize, place: Place, logits: usize) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        self.id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend_from_slice(tokens);
        self.logit_rows.extend((rows.end - logits..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, start, place });
    }

    /// Puts `rows`, such as an image's, in place of the embeddings of the tokens from `first_row` on.
    pub fn embed(&mut self, first_row: usize, rows: Tensor) {
        self.embedded.push((first_row, rows));
    }

    /// Takes every token's embedding, and makes the replacements.
    pub fn overlay(&self, x: Rows, ops: &dyn RowOps) -> Result<Rows> {
        if self.embedded.is_empty() {
            return Ok(x);
        }
        // A blend by ones and zeros is exact, and every back end has it.
        let (given, mut weights) =
            (Tensor::zeros(x.dims(), candle_core::DType::F32, &Device::Cpu)?, vec![[1f32, 0.0]; x.count()]);
        for (first_row, rows) in &self.embedded {
            given.slice_set(rows, 0, *first_row)?;
            weights[*first_row..][..rows.dim(0)?].fill([0.0, 1.0]);
        }
        ops.blend(&[x, given.into()], &Tensor::from_vec(weights.into_flattened(), ((), 2), &Device::Cpu)?.into())
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn logit_rows(&self) -> &[u32] {
        &self.logit_rows
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// Every span's [`Span::run_ends`], each with its span.
    pub fn run_ends(&self, run: usize) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(move |span| span.run_ends(run).map(move |position| (span, position)))
    }
}
