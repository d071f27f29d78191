//! Multi-head latent attention, without position encoding.
//!
//! Keys and values are never expanded. Each head's query is carried into the latent space by the transpose of its key
//! matrix, and its result out of it by its value matrix, so the cache holds one short vector for each position.

use serde::Deserialize;
use tallow_kernels::{FeedForward, Fused, Gate, LatentShape, Latents, Projection, RmsNorm, Rows, Weights};

use super::{DecoderConfig, Heads, Mixer, Size, Split, Step};
use crate::loader::Loader;
use crate::{Error, LayerState, Result};

/// The two inner norms don't follow `rms_norm_eps`.
const NORM_EPS: f32 = 1e-6;

#[derive(Deserialize)]
pub struct LatentAttentionConfig {
    num_attention_heads: Size,
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    /// The part of a key that all heads share. Despite the name, it is not turned.
    qk_rope_head_dim: Size,
    v_head_dim: Size,
    #[serde(default)]
    mla_use_output_gate: bool,
}

struct LatentAttention {
    input: Split,
    /// Present if queries are of low rank.
    query_norm: Option<RmsNorm>,
    /// The parts of the queries that meet each head's own key, and the shared one.
    queries: Split,
    latent_norm: RmsNorm,
    into_latent: Box<dyn FeedForward>,
    out_of_latent: Box<dyn FeedForward>,
    gated: bool,
    scale: f32,
    heads: usize,
    cache: usize,
}

impl LatentAttentionConfig {
    pub fn load(&self, loader: &mut Loader, layer: &str, config: &DecoderConfig) -> Result<Mixer> {
        let (name, hidden, backend) =
            (|part: &str| format!("{layer}.self_attn.{part}"), config.hidden(), loader.backend);
        let [heads, rank, own, shared, value] = [
            self.num_attention_heads,
            self.kv_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
        ]
        .map(Size::get);
        let (query_dim, expanded_dim) = (own + shared, own + value);
        let held = loader.seat().deal(heads);
        let heads = held.len();

        let compressed = loader.projection(&name("kv_a_proj_with_mqa"), (rank + shared, hidden))?;
        let mut input = vec![compressed.outputs(0..rank)?, compressed.outputs(rank..rank + shared)?];
        let (queries, query_norm) = if let Some(query_rank) = self.q_lora_rank.map(Size::get) {
            input.push(loader.projection(&name("q_a_proj"), (query_rank, hidden))?);
            let norm = loader.norm(&name("q_a_layernorm"), query_rank, NORM_EPS)?;
            (loader.projection(&name("q_b_proj"), (held.times(query_dim), query_rank))?, Some(norm))
        } else {
            (loader.projection(&name("q_proj"), (held.times(query_dim), hidden))?, None)
        };
        if self.mla_use_output_gate {
            input.push(loader.projection(&name("g_proj"), (held.times(value), hidden))?);
        }
        let query_part = |is_own| queries.outputs((0..heads * query_dim).filter(|at| (at % query_dim < own) == is_own));

        let expansion = loader.projection(&name("kv_b_proj"), (held.times(expanded_dim), rank))?;
        if let Some(bias) = &expansion.bias
            && bias.abs()?.sum_all()?.to_scalar::<f32>()? != 0.0
        {
            return Err(Error::tensor(&name("kv_b_proj.bias"), "has no place in latent attention"));
        }
        let by_head = |first: usize, len: usize| {
            let expansion = &expansion;
            (0..heads).map(move |head| Ok(expansion.outputs((head * expanded_dim + first..).take(len))?.weights))
        };
        let keys = by_head(0, own).map(|keys: Result<_>| Ok(Weights::Transposed(Box::new(keys?)).into()));
        let values = by_head(own, value).map(|values| values.map(Projection::from));

        let shape = LatentShape { width: rank + shared, value_width: rank, window: None, run: None, index_width: None };
        let attention = LatentAttention {
            input: Split::new(backend, input)?,
            query_norm,
            queries: Split::new(backend, [query_part(true)?, query_part(false)?])?,
            latent_norm: loader.norm(&name("kv_a_layernorm"), rank, NORM_EPS)?,
            into_latent: backend.blockwise(keys.collect::<Result<_>>()?)?,
            out_of_latent: backend.blockwise(values.collect::<Result<_>>()?)?,
            gated: self.mla_use_output_gate,
            scale: (query_dim as f32).sqrt().recip(),
            heads,
            cache: loader.declare(LayerState::Latents(shape)),
        };
        Mixer::load(loader, Box::new(attention), &name("o_proj"), (hidden, held.times(value)))
    }
}

impl Heads for LatentAttention {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows> {
        let mut outputs = self.input.forward(x, Fused::norm(norm))?;
        let entries = step.ops.join(&[step.ops.norm(&outputs.take()?, &self.latent_norm)?, outputs.take()?], 1)?;
        let mut queries = match &self.query_norm {
            Some(query_norm) => self.queries.forward(&outputs.take()?, Fused::norm(query_norm))?,
            None => self.queries.forward(x, Fused::norm(norm))?,
        };
        let own = self.into_latent.forward(&queries.take()?, Fused::NONE)?;
        let queries = step.ops.join(&[own, queries.take()?], self.heads)?;
        let latents =
            Latents { queries: &queries, entries: &entries, scale: self.scale, sinks: None, pooled: None, index: None };
        let mixed = step.state.latents[self.cache].attend(latents, step.batch)?;
        let heads = self.out_of_latent.forward(&mixed, Fused::NONE)?;
        if self.gated { step.ops.gate(&heads, &outputs.take()?, Gate::Sigmoid) } else { Ok(heads) }
    }
}
