//! The operations of image encoders.

use std::sync::Arc;

use candle_core::Result;

use super::activations::rms_norm;
use super::attention::Attention;
use super::simd::Simd;
use super::view::View;
use super::{Cpu, math};
use crate::{Batch, ImageOps, KvCache, KvShape, LayerNorm, PAGE_TOKENS, Place, Qkv, Rows};

impl<S: Simd> ImageOps for Cpu<S> {
    fn layer_norm(&self, x: &Rows, norm: &LayerNorm) -> Result<Rows> {
        let x = View::of(x)?;
        let (weight, bias) = (View::shaped(&norm.weight, 1, x.width)?, View::shaped(&norm.bias, 1, x.width)?);
        let shares = vec![(x.width as f32).recip(); x.width];
        self.each_row(
            x.count,
            x.width,
            #[inline(always)]
            |row, out| {
                let mean = math::dot(self.simd, x.row(row), &shares);
                out.iter_mut().zip(x.row(row)).for_each(|(y, x)| *y = x - mean);
                rms_norm(self.simd, out, weight.row(0), norm.eps);
                math::add_scaled(out, 1.0, bias.row(0));
            },
        )
    }

    fn gelu(&self, x: &Rows) -> Result<Rows> {
        // (1 + tanh(u)) / 2 is sigmoid(2u).
        const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        let (x, simd) = (View::of(x)?, self.simd);
        self.each_row(
            x.count,
            x.width,
            #[inline(always)]
            |row, out| {
                out.copy_from_slice(x.row(row));
                math::map(
                    simd,
                    out,
                    #[inline(always)]
                    |x| math::times_sigmoid(simd, x, x * (x * x * simd.splat(0.044715 * SLOPE) + simd.splat(SLOPE))),
                );
            },
        )
    }

    fn attend_fully(&self, [queries, keys, values]: [&Rows; 3], heads: usize) -> Result<Rows> {
        let (head_dim, pages) = (queries.part_width(heads)?, queries.count().div_ceil(PAGE_TOKENS));
        // An arena of its own gives the pages back when the call ends.
        let cpu = Self { arena: Arc::default(), ..self.clone() };
        let mut attention = Attention::new(&cpu, KvShape { heads, kv_heads: heads, head_dim }, None, pages)?;
        attention.looks_ahead = true;
        let mut batch = Batch::default();
        batch.push(&vec![0; queries.count()], 0, Place::fixed(0..pages as u32, 0), 0);
        attention.attend(Qkv::new(queries, keys, values, (head_dim as f32).sqrt().recip()), &batch)
    }
}
