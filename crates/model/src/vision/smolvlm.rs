//! SmolVLM: SigLIP on square tiles of an image and on the whole of it, with neighbouring patches joined into one row.

use candle_core::Tensor;
use serde::Deserialize;
use serde_json::json;
use tallow_kernels::{Fused, LayerNorm, Linear};

use super::encoder::{Encoder, EncoderLayer, Norm, patch_embedding};
use super::picture::{Filter, Normalization, fold};
use super::{Picture, Preprocessor, Tower, vision_config};
use crate::layers::{Positive, Size};
use crate::loader::Loader;
use crate::{Error, Result};

const MAX_SIDE: usize = 4096;
/// Pillow's number for the filter.
const LANCZOS: u8 = 1;
const BORDER: &str = "<fake_token_around_image>";

#[derive(Deserialize)]
struct Config {
    hidden_size: Size,
    image_token_id: u32,
    scale_factor: Size,
}

#[derive(Deserialize)]
struct VisionConfig {
    hidden_size: Size,
    intermediate_size: Option<Size>,
    num_hidden_layers: Option<Size>,
    num_attention_heads: Option<Size>,
    image_size: Size,
    patch_size: Size,
    layer_norm_eps: Option<Positive>,
}

#[derive(Deserialize)]
struct Processing {
    size: Edge,
    max_image_size: Edge,
    resample: Option<u8>,
    do_resize: Option<bool>,
    do_image_splitting: Option<bool>,
    #[serde(flatten)]
    normalization: Normalization,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: Size,
}

struct SmolVlm {
    processing: Processing,
    encoder: Encoder,
    positions: Tensor,
    connector: Box<dyn Linear>,
    /// The sides of a tile and of a patch in pixels, and of a row in patches.
    tile: usize,
    patch: usize,
    merge: usize,
    token: u32,
}

pub fn load(loader: &mut Loader, preprocessor: &Preprocessor) -> Result<Box<dyn Tower>> {
    loader.rename(&[("^model.vision_model.", "")])?;
    loader.settings.insist(json!({"vision_config/hidden_act": "gelu_pytorch_tanh"}))?;
    let (config, own): (Config, VisionConfig) = (loader.settings.parse()?, vision_config(loader)?);
    let processing: Processing = preprocessor.parse()?;
    let [hidden, tile, patch, merge] =
        [own.hidden_size, own.image_size, own.patch_size, config.scale_factor].map(Size::get);
    if let Some(filter) = processing.resample.filter(|&filter| filter != LANCZOS) {
        return Err(Error::unsupported(format!("`resample` = {filter}"), format!("only {LANCZOS}")));
    }
    if processing.max_image_size.longest_edge.get() != tile || !tile.is_multiple_of(patch * merge) {
        return Err(loader
            .settings
            .error("its image_size must be the processor's max_image_size, and whole rows wide"));
    }
    // Configs leave out what equals transformers' defaults.
    let or = |size: Option<Size>, default| size.map_or(default, Size::get);
    let (inner, eps) = (or(own.intermediate_size, 3072), own.layer_norm_eps.map_or(1e-6, Positive::get));
    let heads = or(own.num_attention_heads, 16);
    if !hidden.is_multiple_of(heads) {
        return Err(loader.settings.error("its vision_config's num_attention_heads must divide the hidden_size"));
    }
    let norm = |loader: &mut Loader, name: &str| -> Result<_> {
        let [weight, bias] = ["weight", "bias"].map(|part| loader.tensor(&format!("{name}.{part}"), &[hidden]));
        Ok(Norm::Layer(LayerNorm { weight: weight?, bias: bias?, eps }))
    };
    let layer = |index| {
        let name = |part: &str| format!("encoder.layers.{index}.{part}");
        let qkv =
            ["q", "k", "v"].map(|part| loader.projection(&name(&format!("self_attn.{part}_proj")), (hidden, hidden)));
        Ok(EncoderLayer {
            norms: [norm(loader, &name("layer_norm1"))?, norm(loader, &name("layer_norm2"))?],
            qkv: loader.backend.linear(qkv.into_iter().collect::<Result<_>>()?)?,
            output: loader.linear(&name("self_attn.out_proj"), (hidden, hidden))?,
            up: loader.linear(&name("mlp.fc1"), (inner, hidden))?,
            down: loader.linear(&name("mlp.fc2"), (hidden, inner))?,
        })
    };
    let layers = (0..or(own.num_hidden_layers, 12)).map(layer).collect::<Result<_>>()?;
    let (embedding, norm) =
        (patch_embedding(loader, "embeddings.patch_embedding", hidden, patch)?, norm(loader, "post_layernorm")?);
    let connector = (config.hidden_size.get(), hidden * merge * merge);
    Ok(Box::new(SmolVlm {
        processing,
        encoder: Encoder::new(loader, embedding, layers, norm, heads),
        positions: loader.tensor("embeddings.position_embedding.weight", &[(tile / patch).pow(2), hidden])?,
        connector: loader.linear("model.connector.modality_projection.proj", connector)?,
        tile,
        patch,
        merge,
        token: config.image_token_id,
    }))
}

/// Gives the longer side a new length, and the shorter one what `round` makes of its length in proportion.
fn rescale((width, height): (usize, usize), longest: usize, round: impl Fn(usize) -> usize) -> (usize, usize) {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => (longest, round((longest as f64 / aspect) as usize).max(1)),
        false => (round((longest as f64 * aspect) as usize).max(1), longest),
    }
}

impl SmolVlm {
    /// The two sizes that an image takes in turn, of which the second is whole tiles.
    fn sizes(&self, mut size: (usize, usize)) -> [(usize, usize); 2] {
        if self.processing.do_resize != Some(false) {
            size = rescale(size, self.processing.size.longest_edge.get(), |side| side.next_multiple_of(2));
        }
        if size.0.max(size.1) > MAX_SIDE {
            size = rescale(size, MAX_SIDE, |side| side);
        }
        let whole = |side: usize| side.max(1).next_multiple_of(self.tile);
        match self.processing.do_image_splitting {
            Some(false) => [size, (self.tile, self.tile)],
            _ => [size, rescale(size, whole(size.0.max(size.1)), whole)],
        }
    }
}

impl Tower for SmolVlm {
    fn placeholder(&self) -> &'static str {
        "<image>"
    }

    fn token(&self) -> u32 {
        self.token
    }

    fn layout(&self, width: usize, height: usize) -> Vec<(String, usize)> {
        let ([_, (width, height)], rows) = (self.sizes((width, height)), (self.tile / self.patch / self.merge).pow(2));
        let (columns, mut layout) = (width / self.tile, Vec::new());
        let tiles = Some(columns * height / self.tile).filter(|&tiles| tiles > 1).unwrap_or(0);
        for tile in 0..tiles {
            let gap = if tile > 0 && tile % columns == 0 { "\n" } else { "" };
            layout.push((format!("{gap}{BORDER}<row_{}_col_{}>", tile / columns + 1, tile % columns + 1), rows));
        }
        let gap = if tiles > 0 { "\n\n" } else { "" };
        layout.extend([(format!("{gap}{BORDER}<global-img>"), rows), (BORDER.into(), 0)]);
        layout
    }

    fn views(&self, picture: &Picture) -> Vec<Picture> {
        let resize = |picture: &Picture, (width, height)| picture.resize(width, height, Filter::Lanczos);
        let [first, second] = self.sizes((picture.width, picture.height));
        let whole = resize(&resize(picture, first), second);
        let mut views = whole.tiles(self.tile, self.tile);
        if views.len() > 1 {
            views.push(resize(&whole, (self.tile, self.tile)));
        }
        views
    }

    fn encode(&self, view: &Picture) -> candle_core::Result<Tensor> {
        let pixels = view.normalized((self.tile, self.tile), 0.0, self.processing.normalization)?;
        let patches = self.encoder.forward(fold(&pixels, self.tile, self.patch)?, self.positions.clone(), None)?;
        self.connector.forward(&fold(&patches, self.tile / self.patch, self.merge)?.into(), Fused::NONE)?.to_tensor()
    }
}
