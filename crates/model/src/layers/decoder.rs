//! What every family has at its ends: an embedding, then its own body of layers, then a norm and a head.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use tallow_kernels::{Angles, Batch, Fused, RmsNorm, RowOps, Rows};

use super::{Columns, DecoderConfig, Multipliers, Rotary, Sum};
use crate::loader::Loader;
use crate::{LayerState, Model, Result, State};

/// A family's layers, and the way that they are joined.
pub trait Body: Send + Sync + 'static {
    /// What is done to the embeddings of tokens, and not to those of images.
    fn prepare(&self, x: Rows, _: &dyn RowOps) -> candle_core::Result<Rows> {
        Ok(x)
    }

    /// From every row's embedding to the last hidden state of the rows that give logits.
    fn forward(&self, x: Rows, step: &mut Step) -> candle_core::Result<Rows>;
}

/// What layers need during one forward pass.
pub struct Step<'a> {
    pub batch: &'a Batch,
    pub state: &'a mut State,
    pub ops: &'a dyn RowOps,
    /// For each of the model's rotations.
    pub angles: Vec<Angles>,
}

impl Step<'_> {
    /// The rows of `x` that give logits.
    pub fn logit_rows(&self, x: &Rows) -> candle_core::Result<Rows> {
        match self.batch.logit_rows() {
            [] => no_rows(x.width()),
            rows if rows.len() == x.count() => Ok(x.clone()),
            rows => self.ops.select(x, rows),
        }
    }
}

fn no_rows(width: usize) -> candle_core::Result<Rows> {
    Tensor::zeros((0, width), DType::F32, &Device::Cpu).map(Rows::from)
}

pub struct Decoder<B> {
    embedding: Columns,
    body: B,
    norm: RmsNorm,
    /// Absent when the embedding serves as the head.
    head: Option<Columns>,
    sum: Sum,
    multipliers: Multipliers,
    rotaries: Vec<Rotary>,
    states: Vec<LayerState>,
    vocab_size: usize,
    context_length: usize,
    ops: Arc<dyn RowOps>,
    device: Device,
}

impl<B: Body> Decoder<B> {
    pub fn load(
        loader: &mut Loader,
        config: &DecoderConfig,
        body: impl FnOnce(&mut Loader) -> Result<B>,
    ) -> Result<Box<dyn Model>> {
        let (rows, backend) = (config.vocab_size.get(), loader.backend);
        let vocab_size = config.unpadded_vocab_size.map_or(rows, |size| size.get().min(rows));
        let tied = config.tie_word_embeddings && !loader.has_own_layer("lm_head", "model.embed_tokens")?;
        // Ranks split the hidden size, so that one matrix can serve at both ends, and every rank has every token.
        let (hidden, seat) = (config.hidden(), loader.seat());
        let parts = (1..=seat.count).rfind(|&parts| hidden.is_multiple_of(parts)).unwrap_or(1);
        let inputs = seat.deal(parts).times(hidden / parts);
        let mut vocabulary = |name| -> Result<_> {
            let padded = loader.vocabulary(name, (rows, inputs))?;
            Ok(Columns::new(loader, if vocab_size < rows { padded.outputs(0..vocab_size)? } else { padded }, inputs)?)
        };
        // The largest tensors come first, while little else is in memory.
        let embedding = vocabulary("model.embed_tokens")?;
        let head = (!tied).then(|| vocabulary("lm_head")).transpose()?;
        // So far there are only those two, which are of one size.
        loader.lookup_bytes = if tied { 0 } else { loader.weight_bytes / 2 };
        let (body, norm) = (body(loader)?, config.norm(loader, "model.norm", config.hidden())?);
        // Some exports repeat a tied head, old ones store the rotary frequencies, and scales for an 8-bit cache are of no use.
        let spare = ["lm_head.weight", ".rotary_emb.inv_freq", "attn.k_scale", "attn.v_scale"];
        loader.finish(|name| spare.iter().any(|ending| name.ends_with(ending)))?;

        Ok(Box::new(Self {
            embedding,
            body,
            norm,
            head,
            sum: Sum::new(loader),
            multipliers: config.multipliers,
            rotaries: std::mem::take(&mut loader.rotaries),
            states: std::mem::take(&mut loader.states),
            vocab_size,
            context_length: config.max_position_embeddings.get() as usize,
            ops: backend.row_ops(),
            device: backend.device().clone(),
        }))
    }
}

impl<B: Body> Model for Decoder<B> {
    fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    fn context_length(&self) -> usize {
        self.context_length
    }

    fn layer_states(&self) -> Vec<LayerState> {
        self.states.clone()
    }

    fn forward(&self, batch: &Batch, state: &mut State) -> candle_core::Result<Rows> {
        let angles = self.rotaries.iter().map(|rotary| rotary.angles(batch.positions(), &self.device));
        let mut step = Step { batch, state, ops: self.ops.as_ref(), angles: angles.collect::<Result<_, _>>()? };
        let x = self
            .sum
            .of(Fused::NONE, |_| self.embedding.lookup(batch.tokens(), self.multipliers.embedding, step.ops))?;
        let x = batch.overlay(self.body.prepare(x, step.ops)?, step.ops)?;
        let x = self.body.forward(x, &mut step)?;
        if batch.logit_rows().is_empty() {
            return no_rows(self.vocab_size);
        }
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        let fused = Fused { scale: self.multipliers.logits, ..Fused::norm(&self.norm) };
        self.sum.of(fused, |fused| head.forward_whole(&x, fused, step.ops))
    }
}
