//! Attention that knows positions by a learned bias for each distance, and by short convolutions of keys and values.

use candle_core::Tensor;
use tallow_kernels::{DistanceBias, Fused, KvShape, Qkv, RmsNorm, Rows};

use super::attention::declare_cache;
use super::{DecoderConfig, Heads, Mixer, ShortConvolution, Split, Step};
use crate::Result;
use crate::loader::Loader;

pub struct RelativeAttentionSpec {
    pub shape: KvShape,
    pub window: Option<usize>,
    /// The features of a query that its bias is made from.
    pub rank: usize,
    /// How many distances have a bias.
    pub extent: usize,
    pub taps: usize,
    /// `(onset, rate)`: with `n` positions to see, scores grow by a factor of `1 + rate * ln(n / onset)`, if above one.
    pub sharpening: Option<(f32, f32)>,
}

struct RelativeAttention {
    input: Split,
    convolution: ShortConvolution,
    query_norm: RmsNorm,
    key_norm: RmsNorm,
    table: Tensor,
    sharpening: Option<(f32, f32)>,
    head_dim: usize,
    key_width: usize,
    cache: usize,
}

impl RelativeAttentionSpec {
    pub fn load(&self, loader: &mut Loader, layer: &str, config: &DecoderConfig) -> Result<Mixer> {
        let &Self { shape, window, rank, extent, taps, sharpening } = self;
        let (name, hidden) = (|part: &str| format!("{layer}.self_attn.{part}"), config.hidden());
        let (cache, own) = declare_cache(loader, shape, window)?;
        let [queries, keys] = own.map(|heads| heads.times(shape.head_dim));
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys), ("r_proj", own[0].times(rank))];
        let parts = parts.into_iter().map(|(part, outputs)| loader.projection(&name(part), (outputs, hidden)));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let heads = RelativeAttention {
            input: Split::new(loader.backend, parts)?,
            convolution: ShortConvolution::residual(loader, &[name("k_sconv"), name("v_sconv")], keys, taps)?,
            query_norm: config.norm(loader, &name("q_norm"), shape.head_dim)?,
            key_norm: config.norm(loader, &name("k_norm"), shape.head_dim)?,
            table: loader.tensor(&name("rel_logits_proj.proj"), &[rank, extent])?.flip(&[1])?,
            sharpening,
            head_dim: shape.head_dim,
            key_width: keys.len(),
            cache,
        };
        Mixer::load(loader, Box::new(heads), &name("o_proj"), (hidden, queries))
    }
}

impl Heads for RelativeAttention {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows> {
        let (mut outputs, width) = (self.input.forward(x, Fused::norm(norm))?, self.key_width);
        let mut queries = step.ops.norm(&outputs.take()?, &self.query_norm)?;
        let convolved = self.convolution.forward(&outputs.take_joined(2)?, None, step)?;
        let keys = step.ops.norm(&convolved.columns(0, width)?, &self.key_norm)?;
        let (values, mut features) = (convolved.columns(width, width)?, outputs.take()?);
        if let Some((onset, rate)) = self.sharpening {
            let factor = |position: usize| 1.0 + rate * ((position + 1) as f32 / onset).max(1.0).ln();
            let factors =
                Tensor::from_iter(step.batch.positions().map(factor), self.table.device())?.unsqueeze(1)?.into();
            (queries, features) = (step.ops.blend(&[queries], &factors)?, step.ops.blend(&[features], &factors)?);
        }
        // Queries and keys are both normalized, so the scale is not the usual square root.
        let (scale, bias) = ((self.head_dim as f32).recip(), DistanceBias { features: &features, table: &self.table });
        let qkv = Qkv { bias: Some(bias), ..Qkv::new(&queries, &keys, &values, scale) };
        step.state.caches[self.cache].attend(qkv, step.batch)
    }
}
