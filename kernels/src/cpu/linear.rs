//! Linear layers, and the norm and residual that are fused around every kind of product.

use std::borrow::Cow;

use candle_core::{Result, bail};

use super::activations::rms_norm;
use super::simd::Simd;
use super::stack::Stack;
use super::view::View;
use super::{Cpu, matrix_of};
use crate::{FeedForward, Fused, Linear, Projection, Rows};

/// An operation's input with its [`Fused`] steps, their shapes checked.
pub struct Operands<'a, S> {
    simd: S,
    pub rows: usize,
    x: View<'a>,
    norm: Option<(View<'a>, f32)>,
    scale: f32,
    residual: Option<View<'a>>,
}

impl<'a, S: Simd> Operands<'a, S> {
    pub fn new(simd: S, x: &'a Rows, fused: Fused<'a>, (inputs, outputs): (usize, usize)) -> Result<Self> {
        let rows = x.count();
        let norm = fused.norm.map(|norm| View::shaped(&norm.weight, 1, inputs).map(|weight| (weight, norm.eps)));
        let residual = fused.residual.map(|residual| View::shaped(residual, rows, outputs)).transpose()?;
        Ok(Self {
            simd,
            rows,
            x: View::shaped(x, rows, inputs)?,
            norm: norm.transpose()?,
            scale: fused.scale,
            residual,
        })
    }

    /// A row of the input, normalized.
    pub fn row(&self, row: usize) -> Cow<'_, [f32]> {
        let mut values = Cow::from(self.x.row(row));
        if let Some((weight, eps)) = &self.norm {
            rms_norm(self.simd, values.to_mut(), weight.row(0), *eps);
        }
        values
    }

    /// Scales the results that go to `row` of the output from `column` on, and adds the residual.
    pub fn finish(&self, row: usize, column: usize, results: &mut [f32]) {
        match &self.residual {
            Some(residual) => {
                results.iter_mut().zip(&residual.row(row)[column..]).for_each(|(y, x)| *y = x + *y * self.scale);
            }
            None if self.scale == 1.0 => {}
            None => results.iter_mut().for_each(|y| *y *= self.scale),
        }
    }
}

pub struct CpuLinear<S> {
    cpu: Cpu<S>,
    stack: Stack,
}

impl<S: Simd> CpuLinear<S> {
    pub fn new(cpu: &Cpu<S>, parts: Vec<Projection>) -> Result<Self> {
        Ok(Self { cpu: cpu.clone(), stack: Stack::new(parts, &cpu.arena)? })
    }
}

impl<S: Simd> Linear for CpuLinear<S> {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let x = Operands::new(self.cpu.simd, x, fused, (self.stack.inputs, self.stack.outputs))?;
        let y = self.cpu.products(&[(&self.stack, x.rows)], &|row| x.row(row), &|row, at, y| x.finish(row, at, y));
        matrix_of(y, self.stack.outputs)
    }

    fn lookup(&self, ids: &[u32], scale: f32) -> Result<Rows> {
        let table = &self.stack.parts[0];
        if let Some(id) = ids.iter().find(|&&id| id as usize >= table.outputs) {
            bail!("token {id} is outside a vocabulary of {}", table.outputs);
        }
        let rows = self.cpu.map_rows(ids.len(), table.inputs, |index, row| {
            table.dequantize(ids[index] as usize, row);
            row.iter_mut().for_each(|x| *x *= scale);
        });
        matrix_of(rows, table.inputs)
    }
}

pub struct Blockwise<S> {
    cpu: Cpu<S>,
    blocks: Vec<Stack>,
}

impl<S: Simd> Blockwise<S> {
    pub fn new(cpu: &Cpu<S>, blocks: Vec<Projection>) -> Result<Self> {
        let blocks = blocks.into_iter().map(|block| Stack::new(vec![block], &cpu.arena)).collect::<Result<Vec<_>>>()?;
        Stack::check_alike(&blocks)?;
        Ok(Self { cpu: cpu.clone(), blocks })
    }
}

impl<S: Simd> FeedForward for Blockwise<S> {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let (count, Stack { inputs, outputs, .. }) = (self.blocks.len(), &self.blocks[0]);
        let x = Operands::new(self.cpu.simd, x, fused, (count * inputs, count * outputs))?;
        let rows: Vec<_> = (0..x.rows).map(|row| x.row(row)).collect();
        let jobs: Vec<_> = self.blocks.iter().map(|block| (block, x.rows)).collect();
        let source = |index: usize| Cow::from(&rows[index % x.rows][index / x.rows * inputs..][..*inputs]);
        let by_block = self.cpu.products(&jobs, &source, &|_, _, _| {});
        let y = self.cpu.map_rows(x.rows, count * outputs, |row, y| {
            for (block, y) in y.chunks_mut(*outputs).enumerate() {
                y.copy_from_slice(&by_block[(block * x.rows + row) * outputs..][..*outputs]);
            }
            x.finish(row, 0, y);
        });
        matrix_of(y, count * outputs)
    }
}
