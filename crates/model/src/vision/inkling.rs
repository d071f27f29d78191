//! Inkling: no attention, only an MLP that joins ever larger squares of pixels until a patch is one row.

use std::sync::Arc;

use candle_core::Tensor;
use serde::Deserialize;
use tallow_kernels::{Fused, Linear, RmsNorm, RowOps};

use super::picture::{Filter, Normalization, fold};
use super::{Picture, Preprocessor, Tower, vision_config};
use crate::layers::{Positive, Size};
use crate::loader::Loader;
use crate::{Error, Result};

const MARKER: &str = "<|content_image|>";
const EPS: f32 = 1e-6;

#[derive(Deserialize)]
struct Config {
    hidden_size: Size,
    image_token_id: Option<u32>,
}

#[derive(Deserialize)]
struct VisionConfig {
    patch_size: Size,
    #[serde(alias = "num_hidden_layers")]
    n_layers: Size,
}

#[derive(Deserialize)]
struct Processing {
    rescale_image_frac: Option<Positive>,
    rescale_image_max_upscaled_long_edge: Option<Size>,
    #[serde(flatten)]
    normalization: Normalization,
}

struct Stage {
    /// The side of the squares that it joins, and how many frames. An image is the same frame over again.
    side: usize,
    frames: usize,
    linear: Box<dyn Linear>,
    norm: Option<RmsNorm>,
}

struct Inkling {
    processing: Processing,
    stages: Vec<Stage>,
    patch: usize,
    token: u32,
    ops: Arc<dyn RowOps>,
}

pub fn load(loader: &mut Loader, preprocessor: &Preprocessor) -> Result<Box<dyn Tower>> {
    loader.rename(&[("^model.visual.", ""), ("^model.vision_tower.", "")])?;
    let (config, own): (Config, VisionConfig) = (loader.settings.parse()?, vision_config(loader)?);
    let (patch, count) = (own.patch_size.get(), own.n_layers.get());
    // The release's names, or transformers'.
    let is_release = loader.has_layer("layers.linear_0");
    let names = |index| match is_release {
        true => ["linear", "norm"].map(|part| format!("layers.{part}_{index}")),
        false => ["projection", "layer_norm"].map(|part| format!("encoder_layers.{index}.{part}")),
    };
    let (mut stages, mut width, mut side_left) = (Vec::new(), 3, patch);
    for index in 0..count {
        let ([linear, norm], is_last) = (names(index), index + 1 == count);
        // A stage's inputs tell how much it joins: space first, and time once a patch is whole.
        let inputs = loader.inputs_of(&linear)?;
        let side = (inputs / width).isqrt().clamp(1, side_left);
        let frames = inputs / (width * side * side);
        if inputs == 0
            || frames * width * side * side != inputs
            || !side_left.is_multiple_of(side)
            || is_last && side < side_left
        {
            return Err(Error::tensor(&linear, format!("has {inputs} inputs, which fit no part of a patch")));
        }
        (width, side_left) =
            (if is_last { config.hidden_size.get() } else { loader.outputs_of(&linear)? }, side_left / side);
        if width == 0 {
            return Err(Error::tensor(&linear, "has no outputs"));
        }
        let norm = if is_last { loader.has_layer("final_norm").then(|| "final_norm".into()) } else { Some(norm) };
        let norm = norm.map(|name| loader.norm(&name, width, EPS)).transpose()?;
        stages.push(Stage { side, frames, linear: loader.linear(&linear, (width, inputs))?, norm });
    }
    let (token, ops) = (config.image_token_id.unwrap_or(200_054), loader.backend.row_ops());
    Ok(Box::new(Inkling { processing: preprocessor.parse()?, stages, patch, token, ops }))
}

impl Inkling {
    /// Small images are enlarged, by default to twice their size as in vLLM.
    fn size(&self, width: usize, height: usize) -> [usize; 2] {
        let factor = self.processing.rescale_image_frac.map_or(2.0, Positive::get);
        let limit = self.processing.rescale_image_max_upscaled_long_edge.map_or(2048, Size::get);
        let longest = width.max(height) as f64;
        let ratio = (longest * f64::from(factor)).min(longest.max(limit as f64)) / longest;
        [width, height].map(|side| ((side as f64 * ratio + 0.5) as usize).max(1))
    }

    /// Each row of patches ends in some padding, even if that takes a whole patch.
    fn columns(&self, width: usize) -> usize {
        width / self.patch + 1
    }
}

impl Tower for Inkling {
    fn placeholder(&self) -> &'static str {
        MARKER
    }

    fn token(&self) -> u32 {
        self.token
    }

    fn layout(&self, width: usize, height: usize) -> Vec<(String, usize)> {
        let [width, height] = self.size(width, height);
        vec![(MARKER.into(), self.columns(width) * height.div_ceil(self.patch))]
    }

    fn views(&self, picture: &Picture) -> Vec<Picture> {
        let [width, height] = self.size(picture.width, picture.height);
        picture.resize(width, height, Filter::Lanczos).tiles(width, self.patch)
    }

    fn encode(&self, view: &Picture) -> candle_core::Result<Tensor> {
        let mut columns = self.columns(view.width) * self.patch;
        let mut x = view.normalized((columns, self.patch), -1.0, self.processing.normalization)?;
        for (index, Stage { side, frames, linear, norm }) in self.stages.iter().enumerate() {
            let input = if index == 0 { x } else { x.gelu_erf()? };
            let y = linear.forward(&fold(&input, columns, *side)?.repeat((1, *frames))?.into(), Fused::NONE)?;
            x = norm.as_ref().map_or(Ok(y.clone()), |norm| self.ops.norm(&y, norm))?.to_tensor()?;
            columns /= side;
        }
        Ok(x)
    }
}
