//! Grouped-query self-attention.

use serde::Deserialize;
use tallow_kernels::{Fused, Gate, KvShape, Qkv, RmsNorm, Rows};

use super::{DecoderConfig, Heads, Mixer, Rotary, RotaryConfig, Size, Split, Step};
use crate::loader::Loader;
use crate::portion::Portion;
use crate::{LayerState, Result};

/// An entry of a config's `layer_types`.
#[derive(Clone, Copy, Deserialize, PartialEq)]
pub enum LayerType {
    #[serde(rename = "full_attention", alias = "hybrid")]
    Full,
    #[serde(rename = "sliding_attention", alias = "hybrid_sliding")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

impl LayerType {
    /// Whether the layer is of this type, if the config lists types.
    pub fn is_listed(self, loader: &Loader, index: usize) -> Result<Option<bool>> {
        Ok(loader.settings.of_layer("layer_types", index)?.map(|kind: Self| kind == self))
    }
}

#[derive(Clone)]
pub struct AttentionSpec {
    pub shape: KvShape,
    pub window: Option<usize>,
    /// What scores are multiplied by.
    pub scale: f32,
    pub rotary: Option<RotaryConfig>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key is normalized.
    pub head_norms: bool,
    pub gate: Option<OutputGate>,
}

/// What the heads' results are multiplied by.
#[derive(Clone, Copy)]
pub enum OutputGate {
    /// The softplus of `g_proj`, which has an output for each head or for each element.
    Softplus,
    /// The sigmoid of outputs that `q_proj` has after each head's query.
    SigmoidInQueries,
}

struct Attention {
    input: Split,
    /// For queries and keys.
    norms: Option<[RmsNorm; 2]>,
    scale: f32,
    gate: Option<Gate>,
    rotary: Option<usize>,
    cache: usize,
}

impl AttentionSpec {
    /// Full, rotated attention as the config describes it.
    pub fn read(loader: &Loader, config: &DecoderConfig) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            num_attention_heads: Size,
            num_key_value_heads: Option<Size>,
            head_dim: Option<Size>,
            #[serde(default)]
            attention_bias: bool,
        }
        let Config { num_attention_heads, num_key_value_heads, head_dim, attention_bias } = loader.settings.parse()?;
        let heads = num_attention_heads.get();
        let head_dim = head_dim.map_or(config.hidden() / heads, Size::get);
        Ok(Self {
            shape: KvShape { heads, kv_heads: num_key_value_heads.map_or(heads, Size::get), head_dim },
            window: None,
            scale: (head_dim as f32).sqrt().recip(),
            rotary: Some(RotaryConfig::read(&loader.settings, &[])?),
            qkv_bias: attention_bias,
            output_bias: attention_bias,
            head_norms: false,
            gate: None,
        })
    }

    pub fn load(&self, loader: &mut Loader, layer: &str, config: &DecoderConfig) -> Result<Mixer> {
        let (cache, [heads, key_heads]) = declare_cache(loader, self.shape, self.window)?;
        let (name, hidden) = (|part: &str| format!("{layer}.self_attn.{part}"), config.hidden());
        let head_dim = self.shape.head_dim;
        let (width, key_width) = (heads.times(head_dim), key_heads.times(head_dim));
        let mut part = |part, outputs| loader.biased_projection(&name(part), (outputs, hidden), self.qkv_bias);
        let (queries, gate) = if let Some(OutputGate::SigmoidInQueries) = self.gate {
            let both = part("q_proj", width.times(2))?;
            let half = |half| both.outputs((0..2 * width.len()).filter(|output| output / head_dim % 2 == half));
            (half(0)?, Some((half(1)?, Gate::Sigmoid)))
        } else {
            (part("q_proj", width)?, None)
        };
        let qkv = [queries, part("k_proj", key_width)?, part("v_proj", key_width)?];
        let (gate_weights, gate) = if let Some(OutputGate::Softplus) = self.gate {
            let outputs = if loader.outputs_of(&name("g_proj"))? == heads.total() { heads } else { width };
            Some((loader.projection(&name("g_proj"), (outputs, hidden))?, Gate::Softplus))
        } else {
            gate
        }
        .unzip();

        let mut norm = |part| config.norm(loader, &name(part), head_dim);
        let norms = if self.head_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None };
        let rotary = self.rotary.as_ref().map(|rotary| Rotary::new(&loader.settings, config, rotary, head_dim));
        let rotary = rotary.transpose()?.map(|rotary| loader.declare_rotary(rotary));
        let input = Split::new(loader.backend, qkv.into_iter().chain(gate_weights))?;
        let attention = Box::new(Attention { input, norms, scale: self.scale, gate, rotary, cache });
        Mixer::load_biased(loader, attention, &name("o_proj"), (hidden, width), self.output_bias)
    }
}

/// Also returns the query heads and the key heads that this rank has.
pub(super) fn declare_cache(
    loader: &mut Loader,
    shape: KvShape,
    window: Option<usize>,
) -> Result<(usize, [Portion; 2])> {
    let KvShape { heads, kv_heads, head_dim } = shape;
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})");
        return Err(loader.settings.error(problem));
    }
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        return Err(loader.settings.error(format!("head_dim must be even and positive, not {head_dim}")));
    }
    let own = loader.seat().deal_heads(heads, kv_heads);
    let shape = KvShape { heads: own[0].len(), kv_heads: own[1].len(), head_dim };
    Ok((loader.declare(window.map_or(LayerState::Pages(shape), |window| LayerState::Window(shape, window))), own))
}

impl Heads for Attention {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows> {
        let mut outputs = self.input.forward(x, Fused::norm(norm))?;
        let (queries, keys, values) = (outputs.take()?, outputs.take()?, outputs.take()?);
        let rotary = self.rotary.map(|index| &step.angles[index]);
        let qkv = Qkv { norms: self.norms.as_ref(), rotary, ..Qkv::new(&queries, &keys, &values, self.scale) };
        let heads = step.state.caches[self.cache].attend(qkv, step.batch)?;
        match self.gate {
            Some(gate) => step.ops.gate(&heads, &outputs.take()?, gate),
            None => Ok(heads),
        }
    }
}
