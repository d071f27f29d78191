//! Inkling: a bias by distance in place of rotation, a short convolution after each half of a layer, and shared
//! experts that the router weighs along with the chosen ones.

use serde::Deserialize;
use serde_json::json;
use tallow_kernels::{KvShape, RmsNorm, RowOps, Rows, Score};

use crate::layers::{
    Block, Body, Decoder, DecoderConfig, ExpertsSpec, Feed, FeedType, Layer, LayerType, Positive,
    RelativeAttentionSpec, Shared, ShortConvolution, Size, Step,
};
use crate::loader::Loader;
use crate::{Model, Result};

/// From the names of the release, and of transformers' text-only and multimodal classes.
const NAMES: &[(&str, &str)] = &[
    ("^model.llm.", "model."),
    ("^model.language_model.", "model."),
    ("^model.embed.", "model.embed_tokens."),
    ("^model.embed_tokens.embed_norm.", "model.embed_norm."),
    ("^model.unembed.", "lm_head."),
    (".attn_norm.", ".input_layernorm."),
    (".mlp_norm.", ".post_attention_layernorm."),
    (".attn.", ".self_attn."),
    (".wq_du.", ".q_proj."),
    (".wk_dv.", ".k_proj."),
    (".wv_dv.", ".v_proj."),
    (".wr_du.", ".r_proj."),
    (".wo_ud.", ".o_proj."),
    (".conv1d.", "."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".shared_w", ".w"),
    (".w13_weight", ".w13"),
    (".w13_dn.", ".w13."),
    (".w2_weight", ".down_proj"),
    (".w2_md.", ".down_proj."),
];

#[derive(Deserialize)]
struct Config {
    num_attention_heads: Size,
    num_key_value_heads: Size,
    head_dim: Size,
    swa_num_attention_heads: Size,
    swa_num_key_value_heads: Size,
    swa_head_dim: Size,
    sliding_window_size: Size,
    local_layer_ids: Option<Vec<usize>>,
    d_rel: Size,
    rel_extent: Size,
    log_scaling_n_floor: Option<Positive>,
    log_scaling_alpha: f32,
    conv_kernel_size: Size,
    dense_mlp_idx: usize,
    n_shared_experts: usize,
    logits_mup_width_multiplier: Positive,
}

struct Inkling {
    embedding_norm: RmsNorm,
    /// Each layer, and the convolutions after its two halves.
    layers: Vec<(Layer, [ShortConvolution; 2])>,
}

pub fn load(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.rename(NAMES)?;
    loader.ignore(&["model.visual.", "model.audio.", "model.vision_tower.", "model.audio_tower.", "model.mtp."]);
    normalize_settings(loader)?;
    let (mut config, own) = (loader.settings.parse::<DecoderConfig>()?, loader.settings.parse::<Config>()?);
    config.multipliers.logits = own.logits_mup_width_multiplier.get().recip();

    Decoder::load(loader, &config, |loader| {
        let layers = config.layers(|index, name| {
            let mixer = own.attention(loader, index)?.load(loader, name, &config)?;
            let block = Block { mixer, feed: own.feed(loader, index, &format!("{name}.mlp"), &config)? };
            let (hidden, taps) = (config.hidden().into(), own.conv_kernel_size.get());
            let mut after = |half| ShortConvolution::residual(loader, &[format!("{name}.{half}_sconv")], hidden, taps);
            let convolutions = [after("attn")?, after("mlp")?];
            Ok((Layer::load(block, loader, name, &config)?, convolutions))
        })?;
        Ok(Inkling { embedding_norm: config.norm(loader, "model.embed_norm", config.hidden())?, layers })
    })
}

fn normalize_settings(loader: &mut Loader) -> Result<()> {
    let settings = &mut loader.settings;
    // In the release, `intermediate_size` is the experts'.
    if settings.get("dense_intermediate_size").is_some() {
        settings
            .alias(&[("intermediate_size", "moe_intermediate_size"), ("dense_intermediate_size", "intermediate_size")]);
    }
    settings.alias(&[
        ("model_max_length", "max_position_embeddings"),
        ("sconv_kernel_size", "conv_kernel_size"),
        ("route_scale", "routed_scaling_factor"),
    ]);
    settings.assume(json!({
        "max_position_embeddings": 131_072, "conv_kernel_size": 4, "dense_mlp_idx": 0, "log_scaling_alpha": 0.1,
        "routed_scaling_factor": 8,
    }));
    settings.insist(json!({
        "gate_activation": "sigmoid", "norm_after_topk": true, "shared_expert_sink": true, "hidden_act": "silu",
        "inference_moe_w13_interleaved": true, "final_logit_softcapping": null, "use_sconv": true,
    }))
}

impl Config {
    fn attention(&self, loader: &Loader, index: usize) -> Result<RelativeAttentionSpec> {
        let listed = LayerType::Sliding.is_listed(loader, index)?;
        let local = self.local_layer_ids.as_ref().map(|layers| layers.contains(&index));
        let slides = listed.or(local).unwrap_or(!(index + 1).is_multiple_of(6));
        let [heads, kv_heads, head_dim, extent] = match slides {
            true => [
                self.swa_num_attention_heads,
                self.swa_num_key_value_heads,
                self.swa_head_dim,
                self.sliding_window_size,
            ],
            false => [self.num_attention_heads, self.num_key_value_heads, self.head_dim, self.rel_extent],
        }
        .map(Size::get);
        Ok(RelativeAttentionSpec {
            shape: KvShape { heads, kv_heads, head_dim },
            window: slides.then_some(extent),
            rank: self.d_rel.get(),
            extent,
            taps: self.conv_kernel_size.get(),
            sharpening: self.log_scaling_n_floor.filter(|_| !slides).map(|onset| (onset.get(), self.log_scaling_alpha)),
        })
    }

    fn feed(&self, loader: &mut Loader, index: usize, name: &str, config: &DecoderConfig) -> Result<Box<dyn Feed>> {
        if FeedType::of_layer(loader, index, (FeedType::Dense, self.dense_mlp_idx))? == FeedType::Dense {
            let scale = loader.scalar(&format!("{name}.global_scale"))?;
            return config.mlp()?.load_scaled(loader, name, scale);
        }
        let shared = Shared::Routed(self.n_shared_experts);
        let mut experts = ExpertsSpec { biased: true, shared, ..ExpertsSpec::read(loader, config, Score::Sigmoid)? };
        experts.routing.scale *= loader.scalar(&format!("{name}.gate.global_scale"))?;
        experts.load(loader, name, config)
    }
}

impl Body for Inkling {
    fn prepare(&self, x: Rows, ops: &dyn RowOps) -> candle_core::Result<Rows> {
        ops.norm(&x, &self.embedding_norm)
    }

    fn forward(&self, mut x: Rows, step: &mut Step) -> candle_core::Result<Rows> {
        for (layer, [after_mixer, after_feed]) in &self.layers {
            x = after_mixer.forward(&layer.mix(&x, None, step)?, Some(&x), step)?;
            x = after_feed.forward(&layer.feed(&x, None, step)?, Some(&x), step)?;
        }
        step.logit_rows(&x)
    }
}
