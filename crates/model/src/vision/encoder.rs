//! A vision transformer: patches in, and layers in which every patch sees every other.

use std::sync::Arc;

use candle_core::Tensor;
use tallow_kernels::{Angles, Fused, ImageOps, LayerNorm, Linear, Projection, RmsNorm, RowOps, Rows, Weights};

use crate::Result;
use crate::loader::Loader;

pub enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

pub struct EncoderLayer {
    /// Before attention, and before the MLP.
    pub norms: [Norm; 2],
    pub qkv: Box<dyn Linear>,
    pub output: Box<dyn Linear>,
    pub up: Box<dyn Linear>,
    pub down: Box<dyn Linear>,
}

pub struct Encoder {
    embedding: Box<dyn Linear>,
    layers: Vec<EncoderLayer>,
    norm: Norm,
    heads: usize,
    ops: Arc<dyn ImageOps>,
    row_ops: Arc<dyn RowOps>,
}

/// A convolution whose stride is its size, as a product with patches that hold each pixel's colours together.
pub fn patch_embedding(loader: &mut Loader, name: &str, hidden: usize, side: usize) -> Result<Box<dyn Linear>> {
    let (kernel, bias) = (loader.tensor(&format!("{name}.weight"), &[hidden, 3, side, side])?, format!("{name}.bias"));
    let weights = Weights::Float(kernel.permute((0, 2, 3, 1))?.flatten_from(1)?);
    let bias = loader.has_tensor(&bias).then(|| loader.tensor(&bias, &[hidden])).transpose()?;
    Ok(loader.backend.linear(vec![Projection { weights, bias }])?)
}

impl Encoder {
    pub fn new(
        loader: &Loader,
        embedding: Box<dyn Linear>,
        layers: Vec<EncoderLayer>,
        norm: Norm,
        heads: usize,
    ) -> Self {
        Self { embedding, layers, norm, heads, ops: loader.backend.image_ops(), row_ops: loader.backend.row_ops() }
    }

    /// `positions` are added to the patches' embeddings, and `angles` turn their queries and keys.
    pub fn forward(&self, patches: Tensor, positions: Tensor, angles: Option<&Angles>) -> candle_core::Result<Tensor> {
        let add =
            |linear: &dyn Linear, y: &Rows, x: &Rows| linear.forward(y, Fused { residual: Some(x), ..Fused::NONE });
        let mut x = add(&*self.embedding, &patches.into(), &positions.into())?;
        for EncoderLayer { norms, qkv, output, up, down } in &self.layers {
            let mut qkv = qkv.forward(&self.normalize(&x, &norms[0])?, Fused::NONE)?.split(3)?;
            if let Some(angles) = angles {
                for part in &mut qkv[..2] {
                    *part = self.row_ops.rotate_ends(part, part.width() / self.heads, angles)?;
                }
            }
            x = add(&**output, &self.ops.attend_fully([&qkv[0], &qkv[1], &qkv[2]], self.heads)?, &x)?;
            let inner = self.ops.gelu(&up.forward(&self.normalize(&x, &norms[1])?, Fused::NONE)?)?;
            x = add(&**down, &inner, &x)?;
        }
        self.normalize(&x, &self.norm)?.to_tensor()
    }

    fn normalize(&self, x: &Rows, norm: &Norm) -> candle_core::Result<Rows> {
        match norm {
            Norm::Rms(norm) => self.row_ops.norm(x, norm),
            Norm::Layer(norm) => self.ops.layer_norm(x, norm),
        }
    }
}
