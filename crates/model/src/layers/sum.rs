//! Results of which each rank computes a part, and which are then added up.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use tallow_kernels::{Collective, Fused, Linear, Projection, RowOps, Rows};

use crate::loader::Loader;
use crate::portion::Portion;

/// With one rank, it does nothing.
#[derive(Clone)]
pub struct Sum {
    collective: Option<Arc<dyn Collective>>,
    is_first: bool,
}

impl Sum {
    pub fn new(loader: &Loader) -> Self {
        Self { collective: loader.rank.map(|rank| Arc::clone(&rank.collective)), is_first: loader.seat().index == 0 }
    }

    /// Only one rank's `part` is handed the residual.
    pub fn of(&self, fused: Fused, part: impl FnOnce(Fused) -> Result<Rows>) -> Result<Rows> {
        let part = part(Fused { residual: fused.residual.filter(|_| self.is_first), ..fused })?;
        match &self.collective {
            Some(collective) => collective.sum(&part),
            None => Ok(part),
        }
    }
}

/// A rank's columns of a matrix, which give a part of each of its outputs.
pub struct Columns {
    linear: Box<dyn Linear>,
    inputs: Portion,
}

impl Columns {
    pub fn new(loader: &Loader, projection: Projection, inputs: Portion) -> Result<Self> {
        Ok(Self { linear: loader.backend.linear(vec![projection])?, inputs })
    }

    /// For rows that have only this rank's inputs.
    pub fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        self.linear.forward(x, Fused { scale: fused.scale * self.inputs.weight(), ..fused })
    }

    /// For rows that have all inputs.
    pub fn forward_whole(&self, x: &Rows, fused: Fused, ops: &dyn RowOps) -> Result<Rows> {
        if self.inputs.is_whole() {
            return self.forward(x, fused);
        }
        let x = fused.norm.map_or(Ok(x.clone()), |norm| ops.norm(x, norm))?;
        self.forward(&x.columns(self.inputs.range().start, self.inputs.len())?, Fused { norm: None, ..fused })
    }

    /// Rows of the matrix, with zeros for the columns of other ranks. All must hold equally many.
    pub fn lookup(&self, ids: &[u32], scale: f32, ops: &dyn RowOps) -> Result<Rows> {
        let (own, width) = (self.linear.lookup(ids, scale * self.inputs.weight())?, self.inputs.len());
        if self.inputs.is_whole() {
            return Ok(own);
        }
        let places = (0..self.inputs.total()).step_by(width).map(|start| f32::from(start == self.inputs.range().start));
        ops.blend(&[own], &Tensor::from_iter(places, &Device::Cpu)?.repeat((ids.len(), 1))?.into())
    }
}
