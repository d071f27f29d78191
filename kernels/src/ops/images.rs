//! What an image encoder needs beside products. Its rows are on the host.

use candle_core::{Result, Tensor};

use crate::Rows;

pub trait ImageOps: Send + Sync {
    fn layer_norm(&self, x: &Rows, norm: &LayerNorm) -> Result<Rows>;

    /// In its form with `tanh`.
    fn gelu(&self, x: &Rows) -> Result<Rows>;

    /// Attention in which every row sees all the rows, and nothing is kept. Takes queries, keys and values.
    fn attend_fully(&self, qkv: [&Rows; 3], heads: usize) -> Result<Rows>;
}

pub struct LayerNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f32,
}
