//! Kimi Linear: KDA in most layers and latent attention in the rest. Kimi-K3 adds attention residuals, latent experts,
//! SiTU, a gate on latent attention and a floor under KDA's decay, each by a setting of its own.

use serde::Deserialize;
use serde_json::json;
use tallow_kernels::{DeltaRule, Gate, Score};

use crate::layers::{
    AttentionResiduals, Block, Blocks, DecoderConfig, DeltaNetParts, ExpertsSpec, FeedType, Latent,
    LatentAttentionConfig, LayerType, Mixer, Projected, Shared, ShortConvolution, Size,
};
use crate::loader::Loader;
use crate::{Model, Result};

const NAMES: &[(&str, &str)] = &[
    ("^language_model.", ""),
    (".block_sparse_moe.", ".mlp."),
    (".forget_gate.", "."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

const SETTINGS: &[(&str, &str)] = &[
    ("model_max_length", "max_position_embeddings"),
    ("num_experts_per_token", "num_experts_per_tok"),
    ("moe_renormalize", "norm_topk_prob"),
    ("linear_attn_config/num_heads", "linear_num_heads"),
    ("linear_attn_config/head_dim", "linear_head_dim"),
    ("linear_attn_config/short_conv_kernel_size", "linear_conv_kernel_dim"),
    ("linear_attn_config/kda_layers", "kda_layers"),
    ("linear_attn_config/gate_lower_bound", "gate_lower_bound"),
    ("linear_attn_config/use_full_rank_gate", "use_full_rank_gate"),
];

#[derive(Deserialize)]
struct Config {
    linear_num_heads: Size,
    linear_head_dim: Size,
    linear_conv_kernel_dim: Size,
    /// Counted from one.
    #[serde(default)]
    kda_layers: Vec<usize>,
    gate_lower_bound: Option<f32>,
    #[serde(default)]
    use_full_rank_gate: bool,
    first_k_dense_replace: usize,
    num_shared_experts: Option<Size>,
    routed_expert_hidden_size: Option<Size>,
    #[serde(default)]
    latent_moe_use_norm: bool,
    attn_res_block_size: Option<Size>,
}

pub fn load(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.rename(NAMES)?;
    loader.ignore(&["vision_tower.", "mm_projector."]);
    loader.settings.alias(SETTINGS);
    loader.settings.assume(json!({"first_k_dense_replace": 1}));
    if loader.settings.get("model_type") == Some(&json!("kimi_linear")) {
        loader.settings.assume(json!({"routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5}));
    }
    loader.settings.insist(json!({
        "mla_use_nope": true, "moe_router_activation_func": "sigmoid", "num_expert_group": 1, "moe_layer_freq": 1,
    }))?;
    let (config, own) = (loader.settings.parse::<DecoderConfig>()?, loader.settings.parse::<Config>()?);
    let attention: LatentAttentionConfig = loader.settings.parse()?;
    let mut experts = ExpertsSpec { biased: true, ..ExpertsSpec::read(loader, &config, Score::Sigmoid)? };
    experts.shared =
        own.num_shared_experts.map_or(Shared::None, |count| Shared::Plain(count.get() * experts.expert.inner));
    experts.latent =
        own.routed_expert_hidden_size.map(|width| Latent { width: width.get(), normed: own.latent_moe_use_norm });

    let block = |loader: &mut Loader, index: usize, layer: &str| {
        let listed = LayerType::Linear.is_listed(loader, index)?;
        let mixer = match listed.unwrap_or(own.kda_layers.contains(&(index + 1))) {
            true => kda(loader, layer, &config, &own)?,
            false => attention.load(loader, layer, &config)?,
        };
        let feed = match FeedType::of_layer(loader, index, (FeedType::Dense, own.first_k_dense_replace))? {
            FeedType::Dense => config.mlp()?.load(loader, &format!("{layer}.mlp"))?,
            _ => experts.load(loader, &format!("{layer}.mlp"), &config)?,
        };
        Ok(Block { mixer, feed })
    };
    match own.attn_res_block_size {
        Some(stage_layers) => AttentionResiduals::model(loader, &config, stage_layers.get(), block),
        None => Blocks::model(loader, &config, block),
    }
}

fn kda(loader: &mut Loader, layer: &str, config: &DecoderConfig, own: &Config) -> Result<Mixer> {
    let (name, hidden) = (|part: &str| format!("{layer}.self_attn.{part}"), config.hidden());
    let (heads, head_dim, taps) =
        (loader.seat().deal(own.linear_num_heads.get()), own.linear_head_dim.get(), own.linear_conv_kernel_dim.get());
    let width = heads.times(head_dim);
    let low_rank = |loader: &mut Loader, part: &str| -> Result<_> {
        let down = loader.projection(&name(&format!("{part}_a_proj")), (head_dim, hidden))?;
        Ok(Projected(down, Some(loader.linear(&name(&format!("{part}_b_proj")), (width, head_dim))?)))
    };
    let gate = match own.use_full_rank_gate {
        true => Projected(loader.projection(&name("g_proj"), (width, hidden))?, None),
        false => low_rank(loader, "g")?,
    };
    let convolutions = ["q_conv1d", "k_conv1d", "v_conv1d"].map(name);
    // AutoRound saves transformers' one joint convolution under the first of the names.
    let (count, channels) = if loader.has_layer(&convolutions[1]) { (3, width) } else { (1, width.sections([1; 3])) };
    let qkv = ["q_proj", "k_proj", "v_proj"].into_iter().map(|part| loader.projection(&name(part), (width, hidden)));
    let parts = DeltaNetParts {
        qkv: qkv.collect::<Result<_>>()?,
        convolution: ShortConvolution::activated(loader, &convolutions[..count], channels, taps)?,
        rule: DeltaRule {
            key_heads: heads.len(),
            value_heads: heads.len(),
            key_dim: head_dim,
            value_dim: head_dim,
            decay_rates: heads.of(&loader.leading(&name("A_log"), heads.total())?)?.exp()?,
            decay_bias: loader.vector(&name("dt_bias"), width)?,
            decay_floor: own.gate_lower_bound,
        },
        decay: low_rank(loader, "f")?,
        strength: loader.delicate(&name("b_proj"), (heads, hidden))?,
        norm: config.norm(loader, &name("o_norm"), head_dim)?,
        gate: (gate, Gate::Sigmoid),
    };
    let heads = parts.assemble(loader)?;
    Mixer::load(loader, heads, &name("o_proj"), (hidden, width))
}
