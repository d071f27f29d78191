//! Qwen2, with biases on queries, keys and values; Qwen3, with norms on queries and keys; and Qwen3's MoE.

use serde::Deserialize;
use serde_json::json;
use tallow_kernels::Score;

use super::llama;
use crate::layers::{AttentionSpec, Block, Blocks, DecoderConfig, ExpertsSpec, LayerType, Size};
use crate::loader::Loader;
use crate::{Model, Result};

#[derive(Deserialize)]
struct Windows {
    #[serde(default)]
    use_sliding_window: bool,
    sliding_window: Option<Size>,
    /// Despite the name, the number of layers that have no window.
    max_window_layers: Option<usize>,
}

impl Windows {
    fn read(loader: &mut Loader) -> Result<Self> {
        loader.settings.assume_unless_null("sliding_window", 4096);
        loader.settings.parse()
    }

    fn size(&self) -> Option<usize> {
        self.sliding_window.filter(|_| self.use_sliding_window).map(Size::get)
    }
}

pub fn load_qwen2(loader: &mut Loader) -> Result<Box<dyn Model>> {
    let config = loader.settings.parse()?;
    let attention = AttentionSpec { qkv_bias: true, output_bias: false, ..AttentionSpec::read(loader, &config)? };
    dense(loader, &config, &attention)
}

pub fn load_qwen3(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.settings.assume(json!({"head_dim": 128}));
    let config = loader.settings.parse()?;
    let attention = AttentionSpec { head_norms: true, ..AttentionSpec::read(loader, &config)? };
    dense(loader, &config, &attention)
}

fn dense(loader: &mut Loader, config: &DecoderConfig, attention: &AttentionSpec) -> Result<Box<dyn Model>> {
    let windows = Windows::read(loader)?;
    Blocks::model(loader, config, |loader, index, layer| {
        let listed = LayerType::Sliding.is_listed(loader, index)?;
        let slides = listed.unwrap_or(index >= windows.max_window_layers.unwrap_or(28));
        let attention = AttentionSpec { window: windows.size().filter(|_| slides), ..attention.clone() };
        llama::block(loader, layer, config, &attention)
    })
}

pub fn load_qwen3_moe(loader: &mut Loader) -> Result<Box<dyn Model>> {
    #[derive(Deserialize)]
    struct Config {
        mlp_only_layers: Vec<usize>,
        decoder_sparse_step: Size,
    }
    loader.settings.assume(json!({"norm_topk_prob": false, "mlp_only_layers": [], "decoder_sparse_step": 1}));
    let (config, own) = (loader.settings.parse()?, loader.settings.parse::<Config>()?);
    let window = Windows::read(loader)?.size();
    let attention = AttentionSpec { head_norms: true, window, ..AttentionSpec::read(loader, &config)? };
    let experts = ExpertsSpec::read(loader, &config, Score::Softmax)?;
    Blocks::model(loader, &config, |loader, index, layer| {
        if own.mlp_only_layers.contains(&index) || (index + 1) % own.decoder_sparse_step.get() != 0 {
            return llama::block(loader, layer, &config, &attention);
        }
        let mixer = attention.load(loader, layer, &config)?;
        Ok(Block { mixer, feed: experts.load(loader, &format!("{layer}.mlp"), &config)? })
    })
}
