//! A model with its cache, on its device.

use std::sync::Arc;

use candle_core::Tensor;
use tallow_kernels::{Backend, Batch, Capacity, Pipeline};
use tallow_model::{Model, State};

use crate::Error;

pub struct Runner {
    pub model: Box<dyn Model>,
    pub state: State,
    /// Present on a device that samples by itself.
    pub pipeline: Option<Arc<dyn Pipeline>>,
}

impl Runner {
    pub fn new(model: Box<dyn Model>, backend: &dyn Backend, capacity: Capacity) -> Result<Self, Error> {
        let state = model.new_state(backend, capacity).map_err(Error::failed)?;
        let pipeline = backend.accelerator().map(|device| device.pipeline()).transpose().map_err(Error::failed)?;
        Ok(Self { model, state, pipeline })
    }

    /// Computes a step, and brings its logits to the host.
    pub fn logits(&mut self, batch: &Batch) -> Result<Tensor, Error> {
        let _turn = self.pipeline.as_ref().map(|pipeline| pipeline.begin());
        self.model.forward(batch, &mut self.state).and_then(|rows| rows.to_tensor()).map_err(Error::failed)
    }
}
