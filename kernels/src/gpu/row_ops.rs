//! The small operations on each row.

use candle_core::{Context, Result, Tensor, bail};

use super::Gpu;
use super::abi::*;
use crate::{Angles, Gate, RmsNorm, RowOps, Rows};

/// The blocks that give a warp to each head.
pub fn head_blocks(heads: usize) -> usize {
    heads.div_ceil(ROW_THREADS / WARP)
}

impl Gpu {
    /// Launches a kernel that has a thread for each element of its result.
    pub(super) fn fill<A: Plain>(
        &self,
        kernel: Kernel<A>,
        (count, width): (usize, usize),
        args: impl FnOnce(Target) -> A,
    ) -> Result<Rows> {
        let y = self.rows(count, width)?;
        self.launch(kernel, y.grid(), args(y.target()?))?;
        Ok(y.into())
    }

    fn whole(&self, x: &Rows) -> Result<View> {
        self.view(x, x.count(), x.width())
    }

    fn combine(&self, x: &Rows, args: Combine) -> Result<Rows> {
        let args = Combine { x: self.whole(x)?, run: args.run.max(1), ..args };
        self.fill(ROW_COMBINE, x.dims(), |y| Combine { y, ..args })
    }

    /// Also returns their number of rows.
    fn sources(&self, sources: &[Rows]) -> Result<(Sources, usize)> {
        let (rows, width) = sources.first().context("nothing to mix")?.dims();
        let views = sources.iter().map(|source| self.view(source, rows, width)).collect::<Result<Vec<_>>>()?;
        Ok((Sources { each: self.stage(&views)?.address, count: sources.len(), width }, rows))
    }
}

impl RowOps for Gpu {
    fn norm(&self, x: &Rows, norm: &RmsNorm) -> Result<Rows> {
        let (size, y) = (norm.weight.elem_count(), self.rows(x.count(), x.width())?);
        let args =
            NormalizeHeads { x: self.whole(x)?, norm: self.optional_norm(Some(norm), size)?, size, y: y.target()? };
        self.launch(ROW_NORM, [y.capacity, head_blocks(x.part_width(size)?), 1], args)?;
        Ok(y.into())
    }

    fn rotate_ends(&self, x: &Rows, head_size: usize, angles: &Angles) -> Result<Rows> {
        x.part_width(head_size)?;
        let (view, rotation) = (self.whole(x)?, self.rotation(angles, x.count(), head_size)?);
        self.fill(ROW_ROTATE_ENDS, x.dims(), |y| RotateEnds { x: view, head_size, rotation, y })
    }

    fn gate(&self, x: &Rows, logits: &Rows, gate: Gate) -> Result<Rows> {
        let formula = match gate {
            Gate::Sigmoid => Formula::SigmoidGate,
            Gate::Silu => Formula::SiluGate,
            Gate::Softplus => Formula::SoftplusGate,
        };
        let (other, run) = (self.view(logits, x.count(), logits.width())?, x.part_width(logits.width())?);
        self.combine(x, Combine { formula, other, run, ..Combine::default() })
    }

    fn blend(&self, sources: &[Rows], weights: &Rows) -> Result<Rows> {
        let (sources, rows) = self.sources(sources)?;
        let (sums, weights) = (weights.part_width(sources.count)?, self.view(weights, rows, weights.width())?);
        self.fill(ROW_BLEND, (rows, sums * sources.width), |y| Blend { sources, weights, y })
    }

    fn weigh(&self, sources: &[Rows], norm: &RmsNorm) -> Result<Rows> {
        let (sources, rows) = self.sources(sources)?;
        let (norm, y) = (self.optional_norm(Some(norm), sources.width)?, self.rows(rows, sources.count)?);
        self.launch(ROW_WEIGH, [y.capacity, 1, 1], Weigh { sources, norm, y: y.target()? })?;
        Ok(y.into())
    }

    fn sinkhorn(&self, logits: &Rows, rounds: usize, eps: f32) -> Result<Rows> {
        let side = logits.width().isqrt();
        if side > WARP {
            bail!("the GPU kernels can mix at most {WARP} streams");
        }
        let (view, y) = (self.view(logits, logits.count(), side * side)?, self.rows(logits.count(), side * side)?);
        let args = Sinkhorn { logits: view, side, divisions: (2 * rounds).saturating_sub(1), eps, y: y.target()? };
        self.queue().push(ROW_SINKHORN, [y.capacity, 1, 1], side * side * size_of::<f32>(), args)?;
        Ok(y.into())
    }

    fn select(&self, x: &Rows, rows: &[u32]) -> Result<Rows> {
        if rows.iter().any(|&row| row as usize >= x.count()) {
            bail!("there are only {} rows", x.count());
        }
        let (view, staged) = (self.whole(x)?, self.stage(rows)?);
        self.fill(ROW_SELECT, (rows.len(), x.width()), |y| Select { x: view, rows: staged.address, y })
    }

    fn join(&self, parts: &[Rows], heads: usize) -> Result<Rows> {
        let rows = parts.first().context("nothing to join")?.count();
        let part = |x: &Rows| Ok(JoinedPart { x: self.view(x, rows, x.width())?, head_size: x.part_width(heads)? });
        let parts = parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        let (head_size, parts) = (parts.iter().map(|part| part.head_size).sum(), self.stage(&parts)?.address);
        self.fill(ROW_JOIN, (rows, heads * head_size), |y| Join { parts, head_size, y })
    }

    fn add(&self, x: &Rows, y: &Rows) -> Result<Rows> {
        let other = self.view(y, x.count(), x.width())?;
        self.combine(x, Combine { formula: Formula::Add, other, ..Combine::default() })
    }

    fn affine(&self, x: &Rows, scales: &Tensor, bias: &Tensor) -> Result<Rows> {
        let (other, bias) = (View { data: self.vector(scales, x.width())?, stride: 0 }, self.vector(bias, x.width())?);
        self.combine(x, Combine { formula: Formula::Affine, other, bias, ..Combine::default() })
    }

    fn sigmoid(&self, x: &Rows, scale: f32, offset: f32) -> Result<Rows> {
        self.combine(x, Combine { formula: Formula::Sigmoid, scale, offset, ..Combine::default() })
    }
}
