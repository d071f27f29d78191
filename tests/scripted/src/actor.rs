//! A model that recites the last `say:HEX;` in its prompt, and then ends its turn.
//!
//! It is only a preference, so grammars and budgets still overrule it. After they do, it picks up at the place in its
//! lines that best matches what has been said.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use candle_core::{Device, Result, Tensor};
use tallow_chat::Vocabulary;
use tallow_kernels::{Batch, KvShape, PAGE_TOKENS, Rows};
use tallow_model::{LayerState, Model, State};

pub const CACHE_TOKENS: usize = 1 << 18;
const TURN_OPENER: &str = "<|im_start|>assistant\n";
/// Bytes of the lines that are directions, and are not said.
const PAUSE: u8 = 1;
const BREAK_DOWN: u8 = 2;

pub struct Actor {
    vocabulary: Arc<Vocabulary>,
    ids: HashMap<Vec<u8>, usize>,
    /// The token in each slot of the pool, in place of its keys and values.
    pool: Mutex<Vec<u32>>,
}

impl Actor {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        let ids = (0..vocabulary.size()).map(|id| (vocabulary.spelling(id as u32).to_vec(), id)).collect();
        Self { vocabulary, ids, pool: Mutex::new(vec![0; CACHE_TOKENS]) }
    }

    fn logits(&self, text: &[u8]) -> Result<Vec<f32>> {
        let (prompt, said) = split_last(text, TURN_OPENER.as_bytes());
        let hex = split_last(prompt, b"say:").1.split(|&byte| byte == b';').next().unwrap_or_default();
        let lines: Vec<u8> =
            hex.chunks(2).map_while(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect();
        let end_of =
            |said: &[u8]| lines.windows(said.len()).position(|window| window == said).map(|at| at + said.len());
        let rest = &lines[(0..said.len()).find_map(|skipped| end_of(&said[skipped..])).unwrap_or(0)..];
        match rest {
            [BREAK_DOWN, ..] => candle_core::bail!("the actor broke down"),
            [PAUSE, ..] => std::thread::sleep(Duration::from_millis(2500)),
            _ => {}
        }
        let mut logits = vec![-100.0; self.vocab_size()];
        logits[self.vocabulary.end_tokens[0] as usize] = 0.0;
        for len in (1..=rest.len().min(32)).filter(|_| rest[0] != PAUSE) {
            self.ids.get(&rest[..len]).inspect(|&&id| logits[id] = 100.0 * len as f32);
        }
        Ok(logits)
    }
}

/// What comes before and after the last `needle`.
fn split_last<'a>(text: &'a [u8], needle: &[u8]) -> (&'a [u8], &'a [u8]) {
    let found = text.windows(needle.len()).rposition(|window| window == needle);
    found.map_or((text, &[]), |at| (&text[..at], &text[at + needle.len()..]))
}

impl Model for Actor {
    fn vocab_size(&self) -> usize {
        self.vocabulary.size()
    }

    fn context_length(&self) -> usize {
        CACHE_TOKENS / 4
    }

    fn layer_states(&self) -> Vec<LayerState> {
        vec![LayerState::Pages(KvShape { heads: 1, kv_heads: 1, head_dim: 16 })]
    }

    fn forward(&self, batch: &Batch, _: &mut State) -> Result<Rows> {
        let (mut pool, mut logits) = (self.pool.lock().expect("nothing here panics"), Vec::new());
        for span in batch.spans() {
            let slot =
                |position| span.place.pages.ids[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
            span.positions()
                .zip(span.rows.clone())
                .for_each(|(position, row)| pool[slot(position)] = batch.tokens()[row]);
            for (_, last) in span.placed_rows().filter(|&(row, _)| batch.logit_rows().contains(&(row as u32))) {
                let text = (0..=last).flat_map(|position| self.vocabulary.spelling(pool[slot(position)]));
                logits.extend(self.logits(&text.copied().collect::<Vec<_>>())?);
            }
        }
        Tensor::from_vec(logits, (batch.logit_rows().len(), self.vocab_size()), &Device::Cpu).map(Rows::from)
    }
}
