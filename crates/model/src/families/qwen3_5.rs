//! Qwen3.5, dense or MoE: Gated DeltaNet in most layers, and gated attention in the rest.
//!
//! For text, the three axes of its multimodal rotation all hold the position, which makes it the usual rotation.

use serde::Deserialize;
use serde_json::json;
use tallow_kernels::{DeltaRule, Gate, Score};

use crate::layers::{
    AttentionSpec, Block, Blocks, DecoderConfig, DeltaNetParts, ExpertsSpec, LayerType, Mixer, OutputGate, Projected,
    Shared, ShortConvolution, Size,
};
use crate::loader::Loader;
use crate::{Model, Result};

#[derive(Deserialize)]
struct Config {
    full_attention_interval: Size,
    linear_conv_kernel_dim: Size,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    output_gate_type: GateType,
    /// Only the MoE has one.
    shared_expert_intermediate_size: Option<Size>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum GateType {
    #[serde(alias = "swish")]
    Silu,
    Sigmoid,
}

pub fn load(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.rename(&[("^model.language_model.", "model."), (".shared_expert.", ".shared_experts.")])?;
    loader.ignore(&["model.visual.", "mtp."]);
    loader.settings.alias(&[("moe_intermediate_size", "intermediate_size")]);
    loader
        .settings
        .assume(json!({"full_attention_interval": 4, "partial_rotary_factor": 0.25, "output_gate_type": "silu"}));
    loader.settings.insist(json!({"attn_output_gate": true}))?;
    let (mut config, own) = (loader.settings.parse::<DecoderConfig>()?, loader.settings.parse::<Config>()?);
    config.centred_norms = true;

    let gate = Some(OutputGate::SigmoidInQueries);
    let attention = AttentionSpec { head_norms: true, gate, ..AttentionSpec::read(loader, &config)? };
    let experts = own.shared_expert_intermediate_size.map(|inner| -> Result<_> {
        Ok(ExpertsSpec { shared: Shared::Gated(inner.get()), ..ExpertsSpec::read(loader, &config, Score::Softmax)? })
    });
    let experts = experts.transpose()?;
    Blocks::model(loader, &config, |loader, index, layer| {
        let listed = LayerType::Linear.is_listed(loader, index)?;
        let mixer = match listed.unwrap_or((index + 1) % own.full_attention_interval.get() != 0) {
            true => delta_net(loader, layer, &config, &own)?,
            false => attention.load(loader, layer, &config)?,
        };
        let feed = match &experts {
            Some(experts) => experts.load(loader, &format!("{layer}.mlp"), &config)?,
            None => config.mlp()?.load(loader, &format!("{layer}.mlp"))?,
        };
        Ok(Block { mixer, feed })
    })
}

fn delta_net(loader: &mut Loader, layer: &str, config: &DecoderConfig, own: &Config) -> Result<Mixer> {
    let (name, hidden) = (|part: &str| format!("{layer}.linear_attn.{part}"), config.hidden());
    let [key_heads, value_heads, key_dim, value_dim] =
        [own.linear_num_key_heads, own.linear_num_value_heads, own.linear_key_head_dim, own.linear_value_head_dim]
            .map(Size::get);
    if !value_heads.is_multiple_of(key_heads) {
        return Err(loader.settings.error("linear attention's key heads must divide its value heads"));
    }
    let (keys, group) = (loader.seat().deal(key_heads), value_heads / key_heads);
    let (heads, width) = (keys.times(group), keys.times(group * value_dim));
    let rule = DeltaRule {
        key_heads: keys.len(),
        value_heads: heads.len(),
        key_dim,
        value_dim,
        decay_rates: loader.vector(&name("A_log"), heads)?.exp()?,
        decay_bias: loader.vector(&name("dt_bias"), heads)?,
        decay_floor: None,
    };
    let gate = if own.output_gate_type == GateType::Sigmoid { Gate::Sigmoid } else { Gate::Silu };
    let (channels, taps) = (keys.sections([key_dim, key_dim, group * value_dim]), own.linear_conv_kernel_dim.get());
    let parts = DeltaNetParts {
        qkv: vec![loader.projection(&name("in_proj_qkv"), (channels, hidden))?],
        convolution: ShortConvolution::activated(loader, &[name("conv1d")], channels, taps)?,
        rule,
        decay: Projected(loader.delicate(&name("in_proj_a"), (heads, hidden))?, None),
        strength: loader.delicate(&name("in_proj_b"), (heads, hidden))?,
        // Unlike the model's other norms, this one stores its weight as it is.
        norm: loader.norm(&name("norm"), value_dim, config.norm_eps())?,
        gate: (Projected(loader.projection(&name("in_proj_z"), (width, hidden))?, None), gate),
    };
    let heads = parts.assemble(loader)?;
    Mixer::load(loader, heads, &name("out_proj"), (hidden, width))
}
