//! Tokens that are computed on the chance that they come next.
//!
//! A draft lies past all that is known, in memory that nobody else can find, so a wrong one is simply given back.
//! A slot can't be rewound: a draft runs in a spare one, and counts only if all of it was right.

use super::Sequence;
use crate::pages::Pools;
use crate::{Chunk, PageId};

#[derive(Default)]
pub struct Draft {
    tokens: Vec<u32>,
    pub slot: Option<PageId>,
}

impl Sequence {
    /// Plans as much of `tokens` as there is memory for. `last` is the chunk that reaches the last known token.
    /// That is lengthened, unless the draft needs a slot and so a chunk of its own.
    pub fn draft(&mut self, tokens: &[u32], last: &mut Chunk, pools: &mut Pools) -> Option<Chunk> {
        let room = (self.pages.len() + pools.pages.available()) * self.page_tokens - self.computed;
        self.draft.tokens =
            tokens[..tokens.len().min(room).min(self.recent.room_for_draft(self.computed, pools))].into();
        let (drafted, end) = (self.draft.tokens.len(), self.computed + self.draft.tokens.len());
        if drafted == 0 {
            return None;
        }
        self.pages.resize_with(end.div_ceil(self.page_tokens), || pools.pages.take_promised());
        self.draft.slot = self.recent.slot.map(|_| pools.slots.take_promised());
        let mut own = self.draft.slot.map(|spare| Chunk {
            start: self.computed,
            tokens: Vec::new(),
            slot_before: last.slot_after,
            slot_after: spare,
            samples: false,
            ..last.clone()
        });
        let chunk = own.as_mut().unwrap_or(last);
        chunk.tokens.extend(&self.draft.tokens);
        (chunk.pages, chunk.drafted) = (self.pages.clone(), drafted);
        self.recent.place_window(chunk, pools);
        own
    }

    /// How many tokens have become known since the step was planned, if the draft foretold them all.
    pub fn foretold(&self) -> Option<usize> {
        self.draft.tokens.starts_with(&self.tokens[self.computed..]).then_some(self.gap())
    }

    /// Keeps what was right of the draft, but leaves `spared` of the known tokens to compute.
    pub fn settle_draft(&mut self, spared: usize, pools: &mut Pools) {
        let Draft { tokens, slot } = std::mem::take(&mut self.draft);
        if tokens.is_empty() {
            return;
        }
        let known = self.tokens[self.computed..].iter().take(self.gap().saturating_sub(spared));
        let right = tokens.iter().zip(known).take_while(|(guess, token)| guess == token).count();
        let kept = if slot.is_some() && right < tokens.len() { 0 } else { right };
        let unwanted = if kept > 0 { std::mem::replace(&mut self.recent.slot, slot) } else { slot };
        pools.slots.release(unwanted.into_iter());

        let (start, end) = (self.computed, self.computed + kept);
        (self.computed, self.reached) = (end, self.reached.max(end));
        pools.pages.release(self.pages.drain(end.div_ceil(self.page_tokens)..));
        self.recent.end_window_at(end, pools);
        if kept > 0 {
            self.publish(start..end, pools);
        }
    }
}
