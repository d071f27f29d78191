//! DeepSeek-V4's attention: one vector is the key and the value of every head. A short window has one for each
//! position, and all of the past has one for each run of positions, pooled.

use candle_core::{DType, Tensor};
use serde::Deserialize;
use tallow_kernels::{Angles, FeedForward, Fused, Index, LatentShape, Latents, Pooling, Projection, RmsNorm, Rows};

use super::{DecoderConfig, Heads, Mixer, Outputs, Rotary, Size, Split, Step};
use crate::loader::Loader;
use crate::{LayerState, Result};

#[derive(Deserialize)]
pub struct CompressedAttentionConfig {
    num_attention_heads: Size,
    pub head_dim: Size,
    q_lora_rank: Size,
    o_groups: Size,
    o_lora_rank: Size,
    sliding_window: Size,
    index_n_heads: Size,
    index_head_dim: Size,
    index_topk: Size,
}

#[derive(Clone, Copy)]
pub struct Compression {
    pub run: usize,
    /// Whether runs overlap, and an index picks the few entries that a row sees.
    pub sparse: bool,
}

struct CompressedAttention {
    input: Split,
    query_norm: RmsNorm,
    /// The queries of attention, and of any index.
    queries: Split,
    head_norm: RmsNorm,
    entry_norm: RmsNorm,
    sinks: Tensor,
    compressor: Option<Compressor>,
    /// The compressor of its keys, and how many entries it picks.
    index: Option<(Compressor, usize)>,
    groups: Box<dyn FeedForward>,
    head_dim: usize,
    rotary: usize,
    cache: usize,
}

impl CompressedAttentionConfig {
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: &str,
        config: &DecoderConfig,
        (compression, rotary): (Option<Compression>, &Rotary),
    ) -> Result<Mixer> {
        let (name, hidden, backend) = (|part: &str| format!("{layer}.attn.{part}"), config.hidden(), loader.backend);
        let [heads, head_dim, rank, groups, group_rank] =
            [self.num_attention_heads, self.head_dim, self.q_lora_rank, self.o_groups, self.o_lora_rank].map(Size::get);
        let (index_heads, index_width) = (self.index_n_heads.get(), self.index_head_dim.get());
        if !(heads * head_dim).is_multiple_of(groups) || rotary.width() > index_width.min(head_dim) {
            return Err(loader.settings.error("o_groups or the rotated part doesn't fit the heads"));
        }
        // A rank takes whole heads and whole groups. Each has all of the entries, and of the index.
        let units =
            (1..=groups).rfind(|&units| heads.is_multiple_of(units) && groups.is_multiple_of(units)).unwrap_or(1);
        let [own_heads, own_groups] = [heads, groups].map(|count| loader.seat().deal(units).times(count / units));
        let results = own_groups.times(group_rank);

        let mut input = vec![
            loader.projection(&name("wq_a"), (rank, hidden))?,
            loader.projection(&name("wkv"), (head_dim, hidden))?,
        ];
        let mut queries = vec![loader.projection(&name("wq_b"), (own_heads.times(head_dim), rank))?];
        let mut compressor = |part: &str, width, compression| {
            Compressor::load(loader, &name(part), config, (width, compression, rotary), &mut input)
        };
        let pooled = compression.map(|compression| compressor("compressor", head_dim, compression)).transpose()?;
        let sparse = compression.filter(|compression| compression.sparse);
        let keys = sparse.map(|sparse| compressor("indexer.compressor", index_width, sparse)).transpose()?;
        if sparse.is_some() {
            input.push(loader.delicate(&name("indexer.weights_proj"), (index_heads, hidden))?);
            queries.push(loader.projection(&name("indexer.wq_b"), (index_heads * index_width, rank))?);
        }
        let stacked = loader.projection(&name("wo_a"), (results, heads * head_dim / groups))?;
        let blocks = (0..own_groups.len()).map(|group| stacked.outputs((group * group_rank..).take(group_rank)));

        let attention = CompressedAttention {
            input: Split::new(backend, input)?,
            query_norm: config.norm(loader, &name("q_norm"), rank)?,
            queries: Split::new(backend, queries)?,
            head_norm: RmsNorm {
                weight: Tensor::ones(head_dim, DType::F32, backend.device())?,
                eps: config.norm_eps(),
            },
            entry_norm: config.norm(loader, &name("kv_norm"), head_dim)?,
            sinks: loader.vector(&name("attn_sink"), own_heads)?,
            compressor: pooled,
            index: keys.map(|keys| (keys, self.index_topk.get())),
            groups: backend.blockwise(blocks.collect::<Result<_, _>>()?)?,
            head_dim,
            rotary: loader.declare_rotary(rotary.clone()),
            cache: loader.declare(LayerState::Latents(LatentShape {
                width: head_dim,
                value_width: head_dim,
                window: Some(self.sliding_window.get()),
                run: compression.map(|compression| compression.run),
                index_width: sparse.map(|_| index_width),
            })),
        };
        Mixer::load(loader, Box::new(attention), &name("wo_b"), (hidden, results))
    }
}

impl Heads for CompressedAttention {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows> {
        let mut outputs = self.input.forward(x, Fused::norm(norm))?;
        let (mut queries, entries) =
            (self.queries.forward(&outputs.take()?, Fused::norm(&self.query_norm))?, outputs.take()?);
        let pooled = self.compressor.as_ref().map_or(Ok(None), |compressor| compressor.forward(&mut outputs, step))?;
        let keys = self.index.as_ref().map_or(Ok(None), |(compressor, _)| compressor.forward(&mut outputs, step))?;

        let (ops, angles) = (step.ops, &step.angles[self.rotary]);
        let turned = |x: &Rows, norm| ops.rotate_ends(&ops.norm(x, norm)?, self.head_dim, angles);
        let (own_queries, entries) = (turned(&queries.take()?, &self.head_norm)?, turned(&entries, &self.entry_norm)?);
        let index = match &self.index {
            Some((keys, top_k)) => {
                Some((ops.rotate_ends(&queries.take()?, keys.pooling.width, angles)?, outputs.take()?, top_k))
            }
            None => None,
        };
        let latents = Latents {
            queries: &own_queries,
            entries: &entries,
            scale: (self.head_dim as f32).sqrt().recip(),
            sinks: Some(&self.sinks),
            pooled: pooled.as_ref(),
            index: index.as_ref().map(|(queries, weights, top_k)| Index {
                queries,
                weights,
                keys: keys.as_ref(),
                top_k: **top_k,
            }),
        };
        let heads = step.state.latents[self.cache].attend(latents, step.batch)?;
        // Values are keys, and so were turned too: turning back leaves only their distance from the query.
        let back = Angles { cos: angles.cos.clone(), sin: angles.sin.neg()? };
        self.groups.forward(&ops.rotate_ends(&heads, self.head_dim, &back)?, Fused::NONE)
    }
}

/// Makes an entry of each run of positions, turned as if it lay at the run's start.
struct Compressor {
    pooling: Pooling,
    run: usize,
    norm: RmsNorm,
    rotary: Rotary,
    slots: usize,
}

impl Compressor {
    /// Adds its two projections to `input`.
    fn load(
        loader: &mut Loader,
        name: &str,
        config: &DecoderConfig,
        (width, Compression { run, sparse }, rotary): (usize, Compression, &Rotary),
        input: &mut Vec<Projection>,
    ) -> Result<Self> {
        let columns = if sparse { 2 * width } else { width };
        for part in ["wkv", "gate_proj"] {
            input.push(loader.projection(&format!("{name}.{part}"), (columns, config.hidden()))?);
        }
        let pooling = Pooling { width, overlap: sparse, bias: loader.tensor(&format!("{name}.ape"), &[run, columns])? };
        let (norm, slots) =
            (config.norm(loader, &format!("{name}.norm"), width)?, LayerState::Slot(pooling.slot_len()));
        Ok(Self { pooling, run, norm, rotary: rotary.clone(), slots: loader.declare(slots) })
    }

    fn forward(&self, outputs: &mut Outputs, step: &mut Step) -> candle_core::Result<Option<Rows>> {
        let (values, scores) = (outputs.take()?, outputs.take()?);
        let Some(pooled) = step.state.slots[self.slots].pool(&self.pooling, &values, &scores, step.batch)? else {
            return Ok(None);
        };
        let starts = step.batch.run_ends(self.run).map(|(_, end)| end + 1 - self.run);
        let angles = self.rotary.angles(starts, self.norm.weight.device())?;
        step.ops.rotate_ends(&step.ops.norm(&pooled, &self.norm)?, self.pooling.width, &angles).map(Some)
    }
}
