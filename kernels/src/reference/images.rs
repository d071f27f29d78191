use candle_core::Result;
use candle_nn::ops::{layer_norm_slow, softmax};

use super::rows::Ops;
use crate::{ImageOps, LayerNorm, Rows};

impl ImageOps for Ops {
    fn layer_norm(&self, x: &Rows, norm: &LayerNorm) -> Result<Rows> {
        layer_norm_slow(x.host()?, &norm.weight, &norm.bias, norm.eps).map(Rows::from)
    }

    fn gelu(&self, x: &Rows) -> Result<Rows> {
        x.host()?.gelu().map(Rows::from)
    }

    fn attend_fully(&self, qkv: [&Rows; 3], heads: usize) -> Result<Rows> {
        let [queries, keys, values] =
            qkv.map(|x| x.host()?.reshape((x.count(), heads, ()))?.transpose(0, 1)?.contiguous());
        let scores = (queries?.matmul(&keys?.t()?)? / (qkv[0].part_width(heads)? as f64).sqrt())?;
        softmax(&scores, 2)?.matmul(&values?)?.transpose(0, 1)?.flatten_from(1).map(Rows::from)
    }
}
