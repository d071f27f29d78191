//! A small model that guesses for a few sequences at a time.
//!
//! A guess need not be exact, so it reads only a sequence's first tokens and its latest. That keeps its cache small,
//! and a long prompt costs it no more than a short one.

use std::time::Instant;

use tallow_kernels::{Backend, Batch, Capacity, PAGE_TOKENS, Place};
use tallow_model::{Footprint, Model};
use tallow_scheduler::SequenceId;

use super::cost::Cost;
use super::glossary::MOST_PIECES;
use super::{Glossary, LONGEST_DRAFT, Notes};
use crate::Error;
use crate::runner::Runner;

/// With more sequences in a step than this, drafting for them costs more than it saves.
pub const SEATS: usize = 4;
const SEAT_TOKENS: usize = 768;
const FIRST_TOKENS: usize = 16;
/// How many of the latest tokens it starts from, and starts again from when a seat is full.
const LATEST_TOKENS: usize = 160;
const _: () = assert!((FIRST_TOKENS + LATEST_TOKENS + LONGEST_DRAFT) * MOST_PIECES <= SEAT_TOKENS);

pub struct DraftModel {
    runner: Runner,
    glossary: Glossary,
    seats: [Seat; SEATS],
    pub cost: Cost,
}

#[derive(Default)]
struct Seat {
    owner: Option<SequenceId>,
    /// How many of the owner's tokens are left out, after its first.
    skipped: usize,
    /// The draft model's own tokens, in the seat's pages.
    cached: Vec<u32>,
}

impl Seat {
    /// What the model is to have read of a text and its own guesses, and how much of that it has.
    fn view(&self, id: SequenceId, notes: &Notes, glossary: &Glossary) -> (Self, usize) {
        let (first, rest) = notes.text.tokens.split_at(FIRST_TOKENS.min(notes.text.tokens.len()));
        let skipping = |skipped: usize| {
            let tokens = first.iter().chain(&rest[skipped..]).copied().chain(notes.modelled.tokens());
            let pieces = tokens.flat_map(|token| glossary.pieces(token)).take(SEAT_TOKENS + 1);
            Self { owner: Some(id), skipped, cached: pieces.copied().collect() }
        };
        let kept = (self.owner == Some(id)).then(|| skipping(self.skipped));
        let view = kept.filter(|view| view.cached.len() <= SEAT_TOKENS);
        let view = view.unwrap_or_else(|| skipping(rest.len().saturating_sub(LATEST_TOKENS)));
        let shared = self.cached.iter().zip(&view.cached).take_while(|(old, new)| old == new && self.owner == Some(id));
        // The last token is always computed, for its logits.
        let read = shared.take(view.cached.len() - 1).count();
        (view, read)
    }
}

impl DraftModel {
    pub fn new(model: Box<dyn Model>, glossary: Glossary, backend: &dyn Backend) -> Result<Self, Error> {
        if Footprint::of(&model.layer_states()).slot_bytes > 0 {
            return Err(Error::Invalid(
                "a draft model can't have recurrent layers, which can't take a guess back".into(),
            ));
        }
        let mut runner = Runner::new(model, backend, Capacity::of_each(SEATS * SEAT_TOKENS / PAGE_TOKENS))?;
        // The first pass faults memory in, and would be mistaken for what a pass costs.
        let mut first = Batch::default();
        first.push(&[0], 0, Place::fixed([0], 0), 1);
        runner.logits(&first)?;
        let cost = Cost::new(backend.accelerator().is_some()).hopeful();
        Ok(Self { runner, glossary, seats: Default::default(), cost })
    }

    /// How many rows it has to compute before it can guess what comes next.
    pub fn backlog(&self, id: SequenceId, notes: &Notes) -> usize {
        let own = self.seats.iter().find(|seat| seat.owner == Some(id));
        let (view, read) = own.unwrap_or(&self.seats[0]).view(id, notes, &self.glossary);
        view.cached.len() - read
    }

    /// The logits that follow each text, by the large model's ids. No seat is taken from those that are `present`, of
    /// which there are at most [`SEATS`].
    pub fn run(&mut self, texts: &[(SequenceId, &Notes)], present: &[SequenceId]) -> Result<Vec<Vec<f32>>, Error> {
        let mut batch = Batch::default();
        for (id, notes) in texts {
            let is_free = |seat: &Seat| seat.owner.is_none_or(|owner| !present.contains(&owner));
            let own = self.seats.iter().position(|seat| seat.owner == Some(*id));
            let at = own.or_else(|| self.seats.iter().position(is_free)).ok_or_else(|| Error::failed("no seat"))?;
            let (view, read) = self.seats[at].view(*id, notes, &self.glossary);
            let pages = (at * SEAT_TOKENS / PAGE_TOKENS..).take(view.cached.len().div_ceil(PAGE_TOKENS));
            batch.push(&view.cached[read..], read, Place::fixed(pages.map(|page| page as u32), 0), 1);
            self.seats[at] = view;
        }
        let start = Instant::now();
        let logits = self.runner.logits(&batch)?.to_vec2().map_err(Error::failed)?;
        let logits = logits.iter().map(|row| self.glossary.logits(row)).collect();
        self.cost.observe(batch.tokens().len(), start.elapsed().as_secs_f32());
        Ok(logits)
    }
}
