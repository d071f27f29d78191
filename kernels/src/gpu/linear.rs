//! Linear layers.

use candle_core::{Context, Result};

use super::abi::{Product, Target};
use super::bank::{Bank, Input};
use super::pack::{Matrix, Part};
use super::tiling::Tiling;
use super::{Gpu, GpuRows};
use crate::{FeedForward, Fused, Linear, Projection, Rows};

impl Gpu {
    /// The result of an operation on `x`, and the arguments with which a product finishes it.
    pub(super) fn outputs(&self, x: &Rows, width: usize, fused: Fused) -> Result<(GpuRows, Product)> {
        let (y, residual) = (self.rows(x.count(), width)?, self.optional_view(fused.residual, x.count(), width)?);
        let args = Product { scale: fused.scale, residual, y: y.target()?, ..Product::default() };
        Ok((y, args))
    }
}

pub struct Stack {
    /// Neighbouring parts of one layout are one matrix.
    banks: Vec<Bank>,
    first_outputs: usize,
    gpu: Gpu,
}

impl Stack {
    pub fn new(gpu: &Gpu, parts: Vec<Projection>) -> Result<Self> {
        let mut matrices: Vec<Matrix> = Vec::new();
        for part in parts {
            let part = Part::new(part)?;
            match matrices.last_mut() {
                Some(matrix) if *matrix.layout() == part.layout => matrix.parts.push(part),
                _ => matrices.push(part.into()),
            }
        }
        let first_outputs = matrices.first().context("a linear layer has no parts")?.parts[0].outputs;
        let banks = matrices.into_iter().map(|matrix| Bank::new(gpu, [(matrix, None)])).collect::<Result<_>>()?;
        Ok(Self { banks, first_outputs, gpu: gpu.clone() })
    }
}

impl Linear for Stack {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let (y, mut args) = self.gpu.outputs(x, self.banks.iter().map(|bank| bank.outputs).sum(), fused)?;
        for bank in &self.banks {
            bank.multiply(Input::Rows(x, fused.norm), Tiling::Dense(y.capacity), args)?;
            args.y = Target { data: args.y.data.skip::<f32>(bank.outputs), ..args.y };
            args.residual = args.residual.shifted(bank.outputs);
        }
        Ok(y.into())
    }

    fn lookup(&self, ids: &[u32], scale: f32) -> Result<Rows> {
        self.banks[0].lookup(ids, self.first_outputs, scale)
    }
}

pub struct Blockwise {
    bank: Bank,
    blocks: usize,
    gpu: Gpu,
}

impl Blockwise {
    pub fn new(gpu: &Gpu, blocks: Vec<Projection>) -> Result<Self> {
        let matrices =
            blocks.into_iter().map(|block| Ok((Part::new(block)?.into(), None))).collect::<Result<Vec<_>>>()?;
        Ok(Self { blocks: matrices.len(), bank: Bank::new(gpu, matrices)?, gpu: gpu.clone() })
    }
}

impl FeedForward for Blockwise {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let (y, args) = self.gpu.outputs(x, self.blocks * self.bank.outputs, fused)?;
        self.bank.multiply(
            Input::Rows(x, fused.norm),
            Tiling::Dense(y.capacity),
            Product { blocks: self.blocks, ..args },
        )?;
        Ok(y.into())
    }
}
