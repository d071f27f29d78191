//! A layer's two halves, and the usual body, in which each half adds to one residual stream.

use tallow_kernels::{Fused, RmsNorm, RowOps, Rows};

use super::{Body, Columns, Decoder, DecoderConfig, Step, Sum};
use crate::loader::Loader;
use crate::portion::Portion;
use crate::{Model, Result};

/// The part of a layer that looks at other positions: attention, or a recurrence.
pub trait Heads: Send + Sync {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows>;
}

/// A rank's heads, and the projection of their results.
pub struct Mixer {
    heads: Box<dyn Heads>,
    output: Columns,
}

impl Mixer {
    /// `dims` are those of the layer `output`, with the portion of its inputs that `heads` gives.
    pub fn load(loader: &mut Loader, heads: Box<dyn Heads>, output: &str, dims: (usize, Portion)) -> Result<Self> {
        Self::load_biased(loader, heads, output, dims, false)
    }

    pub fn load_biased(
        loader: &mut Loader,
        heads: Box<dyn Heads>,
        output: &str,
        dims: (usize, Portion),
        biased: bool,
    ) -> Result<Self> {
        let projection = loader.biased_projection(output, dims, biased)?;
        Ok(Self { heads, output: Columns::new(loader, projection, dims.1)? })
    }
}

/// The part of a layer that takes each row by itself: an MLP, or experts. A rank gives its part of the result.
pub trait Feed: Send + Sync {
    fn forward(&self, x: &Rows, tokens: &[u32], fused: Fused, ops: &dyn RowOps) -> candle_core::Result<Rows>;
}

/// What a family chooses for each layer.
pub struct Block {
    pub mixer: Mixer,
    pub feed: Box<dyn Feed>,
}

/// A block with a norm before each half.
pub struct Layer {
    block: Block,
    mixer_norm: RmsNorm,
    feed_norm: RmsNorm,
    sum: Sum,
}

impl Layer {
    pub fn load(block: Block, loader: &mut Loader, name: &str, config: &DecoderConfig) -> Result<Self> {
        let sum = Sum::new(loader);
        let mut norm = |part| config.norm(loader, &format!("{name}.{part}"), config.hidden());
        Ok(Self { block, mixer_norm: norm("input_layernorm")?, feed_norm: norm("post_attention_layernorm")?, sum })
    }

    pub fn mix(&self, x: &Rows, residual: Option<&Rows>, step: &mut Step) -> candle_core::Result<Rows> {
        self.project(&self.block.mixer.heads.forward(x, &self.mixer_norm, step)?, Fused { residual, ..Fused::NONE })
    }

    pub fn feed(&self, x: &Rows, residual: Option<&Rows>, step: &Step) -> candle_core::Result<Rows> {
        self.feed_rows(x, step.batch.tokens(), Fused { residual, ..Fused::NONE }, step.ops)
    }

    fn project(&self, heads: &Rows, fused: Fused) -> candle_core::Result<Rows> {
        self.sum.of(fused, |fused| self.block.mixer.output.forward(heads, fused))
    }

    fn feed_rows(&self, x: &Rows, tokens: &[u32], fused: Fused, ops: &dyn RowOps) -> candle_core::Result<Rows> {
        self.sum
            .of(Fused { norm: Some(&self.feed_norm), ..fused }, |fused| self.block.feed.forward(x, tokens, fused, ops))
    }
}

pub struct Blocks {
    layers: Vec<Layer>,
    residual_multiplier: f32,
}

impl Blocks {
    /// Loads a whole model. `block` is given each layer's index and the prefix of its tensors.
    pub fn model(
        loader: &mut Loader,
        config: &DecoderConfig,
        block: impl Fn(&mut Loader, usize, &str) -> Result<Block>,
    ) -> Result<Box<dyn Model>> {
        Decoder::load(loader, config, |loader| {
            let layers = config.layers(|index, name| Layer::load(block(loader, index, name)?, loader, name, config))?;
            Ok(Self { layers, residual_multiplier: config.multipliers.residual })
        })
    }
}

impl Body for Blocks {
    fn forward(&self, mut x: Rows, step: &mut Step) -> candle_core::Result<Rows> {
        let (scale, mut tokens) = (self.residual_multiplier, step.batch.tokens().to_vec());
        for (index, layer) in self.layers.iter().enumerate() {
            let mut heads = layer.block.mixer.heads.forward(&x, &layer.mixer_norm, step)?;
            // Once the last state is stored, only the rows that give logits still matter.
            if index + 1 == self.layers.len() {
                (x, heads) = (step.logit_rows(&x)?, step.logit_rows(&heads)?);
                tokens = step.batch.logit_rows().iter().map(|&row| tokens[row as usize]).collect();
                if tokens.is_empty() {
                    break;
                }
            }
            x = layer.project(&heads, Fused { norm: None, scale, residual: Some(&x) })?;
            x = layer.feed_rows(&x, &tokens, Fused { norm: None, scale, residual: Some(&x) }, step.ops)?;
        }
        Ok(x)
    }
}
