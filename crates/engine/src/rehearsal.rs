//! Finds out what a model's steps need of a device, before the rest of its memory goes to the cache.

use tallow_kernels::{Backend, Batch, Capacity, PAGE_TOKENS, Place};
use tallow_model::Model;

use crate::Error;
use crate::budget::{RUNNING_SEQUENCES, step_tokens};

/// Queues the largest steps and the smallest without running them, so that the device has taken their scratch and has
/// seen their kernels. Does nothing on a CPU.
pub fn rehearse(model: &dyn Model, backend: &dyn Backend) -> Result<(), Error> {
    let Some(device) = backend.accelerator() else { return Ok(()) };
    let (pipeline, most) = (device.pipeline().map_err(Error::failed)?, step_tokens(backend));
    let mut state = model.new_state(backend, Capacity::of_each(1)).map_err(Error::failed)?;
    for (decoding, prompt) in [(RUNNING_SEQUENCES - 1, most + 1 - RUNNING_SEQUENCES), (0, most), (0, 1)] {
        let mut batch = Batch::default();
        for len in std::iter::repeat_n(1, decoding).chain([prompt]) {
            batch.push(&vec![0; len], 0, Place::fixed(vec![0; len.div_ceil(PAGE_TOKENS)], 0), 1);
        }
        let turn = pipeline.begin();
        model.forward(&batch, &mut state).and_then(|logits| turn.rehearse(&logits)).map_err(Error::failed)?;
    }
    Ok(())
}
