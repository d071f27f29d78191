//! Kimi-K3: one transformer over all of an image's patches, at its own size and turned by their rows and columns.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::json;
use tallow_kernels::{Angles, Fused, Linear, RmsNorm, RowOps};

use super::encoder::{Encoder, EncoderLayer, Norm, patch_embedding};
use super::picture::{Filter, Normalization, fold};
use super::{Picture, Preprocessor, Tower, vision_config};
use crate::Result;
use crate::layers::{Positive, Size};
use crate::loader::Loader;

/// The side of the squares of patches that become one row.
const MERGE: usize = 2;
const ROTARY_BASE: f32 = 10_000.0;

#[derive(Deserialize)]
struct Config {
    hidden_size: Size,
    media_placeholder_token_id: u32,
}

#[derive(Deserialize)]
struct VisionConfig {
    patch_size: Size,
    init_pos_emb_height: Size,
    init_pos_emb_width: Size,
    vt_num_attention_heads: Size,
    vt_num_hidden_layers: Size,
    vt_hidden_size: Size,
    vt_intermediate_size: Size,
    qkv_hidden_size: Size,
    projector_ln_eps: Option<Positive>,
}

#[derive(Deserialize)]
struct Processor {
    media_proc_cfg: Processing,
}

#[derive(Deserialize)]
struct Processing {
    in_patch_limit: Size,
    patch_limit_on_one_side: Size,
    #[serde(flatten)]
    normalization: Normalization,
}

struct Kimi {
    processing: Processing,
    encoder: Encoder,
    /// `[1, hidden, rows, columns]`, which is stretched over each image.
    positions: Tensor,
    projector: [Box<dyn Linear>; 2],
    norm: RmsNorm,
    patch: usize,
    head_dim: usize,
    token: u32,
    ops: Arc<dyn RowOps>,
}

pub fn load(loader: &mut Loader, preprocessor: &Preprocessor) -> Result<Box<dyn Tower>> {
    loader.rename(&[("^vision_tower.", "")])?;
    loader.settings.insist(json!({
        "vision_config/norm_type": "rmsnorm", "vision_config/pos_emb_interpolation_mode": "bilinear",
        "vision_config/mm_projector_type": "patchmergerv2", "vision_config/merge_kernel_size": [MERGE, MERGE],
    }))?;
    let (config, own): (Config, VisionConfig) = (loader.settings.parse()?, vision_config(loader)?);
    let [hidden, inner, width, heads, patch] =
        [own.vt_hidden_size, own.vt_intermediate_size, own.qkv_hidden_size, own.vt_num_attention_heads, own.patch_size]
            .map(Size::get);
    if !width.is_multiple_of(4 * heads) {
        return Err(loader.settings.error("qkv_hidden_size must give each head a multiple of four"));
    }
    let norm = |loader: &mut Loader, name: &str| loader.norm(name, hidden, f32::EPSILON).map(Norm::Rms);
    let layer = |index| {
        let name = |part: &str| format!("encoder.blocks.{index}.{part}");
        Ok(EncoderLayer {
            norms: [norm(loader, &name("norm0"))?, norm(loader, &name("norm1"))?],
            qkv: loader.linear(&name("wqkv"), (3 * width, hidden))?,
            output: loader.linear(&name("wo"), (hidden, width))?,
            up: loader.linear(&name("mlp.fc0"), (inner, hidden))?,
            down: loader.linear(&name("mlp.fc1"), (hidden, inner))?,
        })
    };
    let layers = (0..own.vt_num_hidden_layers.get()).map(layer).collect::<Result<_>>()?;
    let (embedding, norm) =
        (patch_embedding(loader, "patch_embed.proj", hidden, patch)?, norm(loader, "encoder.final_layernorm")?);
    let grid = [own.init_pos_emb_height.get(), own.init_pos_emb_width.get(), hidden];
    let (merged, outputs) = (hidden * MERGE * MERGE, config.hidden_size.get());
    Ok(Box::new(Kimi {
        processing: preprocessor.parse::<Processor>()?.media_proc_cfg,
        encoder: Encoder::new(loader, embedding, layers, norm, heads),
        positions: loader
            .tensor("patch_embed.pos_emb.weight", &grid)?
            .permute((2, 0, 1))?
            .contiguous()?
            .unsqueeze(0)?,
        projector: [
            loader.linear("mm_projector.proj.0", (merged, merged))?,
            loader.linear("mm_projector.proj.2", (outputs, merged))?,
        ],
        norm: loader.norm("mm_projector.post_norm", outputs, own.projector_ln_eps.map_or(1e-5, Positive::get))?,
        patch,
        head_dim: width / heads,
        token: config.media_placeholder_token_id,
        ops: loader.backend.row_ops(),
    }))
}

impl Kimi {
    /// An image shrinks until its patches are few enough, in all and along each side.
    fn size(&self, width: usize, height: usize) -> [usize; 2] {
        let (patches, longest) = ((width / self.patch).max(1) * (height / self.patch).max(1), width.max(height));
        let limit = self.processing.patch_limit_on_one_side.get() * self.patch;
        let by_area = (self.processing.in_patch_limit.get() as f64 / patches as f64).sqrt();
        let scale = by_area.min(limit as f64 / longest as f64).min(1.0);
        [width, height].map(|side| ((side as f64 * scale) as usize).clamp(1, limit))
    }

    /// In patches, after padding.
    fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        size.map(|side| side.div_ceil(self.patch).next_multiple_of(MERGE))
    }

    /// A head's pairs turn by the patch's column and by its row, alternately.
    fn angles(&self, [columns, rows]: [usize; 2]) -> candle_core::Result<Angles> {
        let frequency = |index: usize| ROTARY_BASE.powf(-4.0 * index as f32 / self.head_dim as f32);
        let frequencies: Vec<_> = (0..self.head_dim / 4).map(frequency).collect();
        let angles = (0..rows * columns).flat_map(|patch| {
            frequencies.iter().flat_map(move |turn| [patch % columns, patch / columns].map(|at| at as f32 * turn))
        });
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((rows * columns, ()))?;
        Ok(Angles { cos: angles.cos()?, sin: angles.sin()? })
    }
}

impl Tower for Kimi {
    fn placeholder(&self) -> &'static str {
        "<|media_pad|>"
    }

    fn token(&self) -> u32 {
        self.token
    }

    fn layout(&self, width: usize, height: usize) -> Vec<(String, usize)> {
        let [columns, rows] = self.grid(self.size(width, height));
        let opening = format!("<|media_begin|>image {width}x{height}<|media_content|>");
        vec![(opening, columns * rows / (MERGE * MERGE)), ("<|media_end|>".into(), 0)]
    }

    fn views(&self, picture: &Picture) -> Vec<Picture> {
        let [width, height] = self.size(picture.width, picture.height);
        vec![picture.resize(width, height, Filter::Bicubic)]
    }

    fn encode(&self, view: &Picture) -> candle_core::Result<Tensor> {
        let grid @ [columns, rows] = self.grid([view.width, view.height]);
        let pixels = view.normalized((columns * self.patch, rows * self.patch), 0.0, self.processing.normalization)?;
        let positions = self.positions.upsample_bilinear2d(rows, columns, false)?.reshape(((), rows * columns))?;
        let patches = fold(&pixels, columns * self.patch, self.patch)?;
        let x = self.encoder.forward(patches, positions.t()?.contiguous()?, Some(&self.angles(grid)?))?;
        let [first, second] = &self.projector;
        let x = first.forward(&fold(&x, columns, MERGE)?.into(), Fused::NONE)?.to_tensor()?.gelu_erf()?;
        self.ops.norm(&second.forward(&x.into(), Fused::NONE)?, &self.norm)?.to_tensor()
    }
}
