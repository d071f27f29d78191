//! The small operations on each row.

use candle_core::{Result, bail};

use super::activations::rms_norm;
use super::simd::Simd;
use super::view::View;
use super::{Cpu, math, matrix_of};
use crate::{Angles, Gate, RmsNorm, RowOps, Rows};

impl<S: Simd> Cpu<S> {
    /// As [`Self::map_rows`], with `fill`, an `#[inline(always)]` closure, compiled for the instruction set.
    pub(super) fn each_row(&self, rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Rows> {
        let vectorized = |row, out: &mut [f32]| {
            self.simd.vectorize(
                #[inline(always)]
                || fill(row, out),
            )
        };
        matrix_of(self.map_rows(rows, width, vectorized), width)
    }
}

/// Rows of one shape, and that shape.
fn alike(all: &[Rows]) -> Result<(Vec<View<'_>>, usize, usize)> {
    let Some(first) = all.first() else { bail!("nothing to mix") };
    let (rows, width) = first.dims();
    Ok((all.iter().map(|each| View::shaped(each, rows, width)).collect::<Result<_>>()?, rows, width))
}

impl<S: Simd> RowOps for Cpu<S> {
    fn norm(&self, x: &Rows, norm: &RmsNorm) -> Result<Rows> {
        let weight = View::of(&norm.weight)?;
        let (x, _) = View::divided(x, x.count(), weight.width)?;
        self.each_row(x.count, x.width, |row, out| {
            out.copy_from_slice(x.row(row));
            out.chunks_mut(weight.width).for_each(|head| rms_norm(self.simd, head, weight.row(0), norm.eps));
        })
    }

    fn rotate_ends(&self, x: &Rows, head_dim: usize, angles: &Angles) -> Result<Rows> {
        let (cos, sin) = (View::of(&angles.cos)?, View::of(&angles.sin)?);
        let (x, _) = View::divided(x, cos.count, head_dim)?;
        let Some(kept) = head_dim.checked_sub(2 * cos.width) else { bail!("more angles than pairs to turn") };
        self.each_row(
            x.count,
            x.width,
            #[inline(always)]
            |row, out| {
                out.copy_from_slice(x.row(row));
                for head in out.chunks_mut(head_dim) {
                    let angles = cos.row(row).iter().zip(sin.row(row));
                    for ([x, y], (cos, sin)) in head[kept..].as_chunks_mut().0.iter_mut().zip(angles) {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                }
            },
        )
    }

    fn gate(&self, x: &Rows, logits: &Rows, gate: Gate) -> Result<Rows> {
        let (simd, logits) = (self.simd, View::of(logits)?);
        let (x, run) = View::divided(x, logits.count, logits.width)?;
        self.each_row(
            x.count,
            x.width,
            #[inline(always)]
            |row, out| {
                let mut factors = logits.row(row).to_vec();
                math::map(
                    simd,
                    &mut factors,
                    #[inline(always)]
                    |logit| match gate {
                        Gate::Sigmoid => math::sigmoid(simd, logit),
                        Gate::Silu => math::silu(simd, logit),
                        Gate::Softplus => math::softplus(simd, logit),
                    },
                );
                if run == 1 {
                    out.iter_mut().zip(x.row(row)).zip(factors).for_each(|((y, x), factor)| *y = x * factor);
                } else {
                    for ((y, x), factor) in out.chunks_mut(run).zip(x.row(row).chunks(run)).zip(factors) {
                        math::add_scaled(y, factor, x);
                    }
                }
            },
        )
    }

    fn blend(&self, sources: &[Rows], weights: &Rows) -> Result<Rows> {
        let (sources, rows, width) = alike(sources)?;
        let (weights, sums) = View::divided(weights, rows, sources.len())?;
        self.each_row(
            rows,
            sums * width,
            #[inline(always)]
            |row, out| {
                for (sum, out) in out.chunks_mut(width).enumerate() {
                    for (index, source) in sources.iter().enumerate() {
                        math::add_scaled(out, weights.row(row)[index * sums + sum], source.row(row));
                    }
                }
            },
        )
    }

    fn weigh(&self, sources: &[Rows], norm: &RmsNorm) -> Result<Rows> {
        let (simd, (sources, rows, width)) = (self.simd, alike(sources)?);
        let weight = View::shaped(&norm.weight, 1, width)?;
        self.each_row(
            rows,
            sources.len(),
            #[inline(always)]
            |row, out| {
                for (score, source) in out.iter_mut().zip(&sources) {
                    let x = source.row(row);
                    *score = math::dot(simd, x, weight.row(0)) * math::inverse_rms(simd, x, norm.eps);
                }
                math::softmax(simd, out);
            },
        )
    }

    fn sinkhorn(&self, logits: &Rows, rounds: usize, eps: f32) -> Result<Rows> {
        let (rows, side) = (logits.count(), logits.width().isqrt());
        let logits = View::shaped(logits, rows, side * side)?;
        self.each_row(
            rows,
            logits.width,
            #[inline(always)]
            |row, matrix| {
                matrix.copy_from_slice(logits.row(row));
                for line in matrix.chunks_mut(side) {
                    math::softmax(self.simd, line);
                }
                matrix.iter_mut().for_each(|x| *x += eps);
                // The steps from one line to the next, and along a line: of columns, then of rows.
                for (across, along) in [(1, side), (side, 1)].into_iter().cycle().take((2 * rounds).saturating_sub(1)) {
                    for line in 0..side {
                        let places = (0..side).map(|place| line * across + place * along);
                        let total = places.clone().map(|at| matrix[at]).sum::<f32>() + eps;
                        places.for_each(|at| matrix[at] /= total);
                    }
                }
            },
        )
    }
}
