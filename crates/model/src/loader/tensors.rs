//! What a checkpoint holds, and its small tensors by name.

use candle_core::{DType, Tensor};
use safetensors::Dtype;
use tallow_kernels::{RmsNorm, Weights};

use super::{Contents, Loader};
use crate::Result;
use crate::checkpoint::{Entry, FLOATS};
use crate::portion::Portion;

const MAX_SMALL_ELEMENTS: usize = 1 << 25;

impl Loader<'_> {
    pub fn has_tensor(&self, name: &str) -> bool {
        self.shards.has(name)
    }

    pub fn has_layer(&self, name: &str) -> bool {
        self.shards.has(&format!("{name}.weight")) || self.has_quantized_layer(name)
    }

    /// Whether the layer is there, and is no copy of `twin`. A fine-tune may untie two and leave the config as it was.
    pub fn has_own_layer(&self, name: &str, twin: &str) -> Result<bool> {
        let [own, twin] = [name, twin].map(|layer| self.shards.get(&format!("{layer}.weight")));
        match (own, twin) {
            (Ok(own), Ok(twin)) if !self.has_quantized_layer(name) => {
                Ok(self.contents == Contents::Read && !own.equals(twin)?)
            }
            _ => Ok(self.has_layer(name)),
        }
    }

    pub(super) fn has_quantized_layer(&self, name: &str) -> bool {
        self.format.holds(&self.shards, name)
    }

    /// The number of a layer's outputs, where the config doesn't give it or can't be trusted to.
    pub fn outputs_of(&self, name: &str) -> Result<usize> {
        let dims = |suffix| self.shards.dims2(&format!("{name}.{suffix}"));
        dims("scales").map(|dims| dims.1).or_else(|_| Ok(dims("weight_packed").or_else(|_| dims("weight"))?.0))
    }

    /// The same for the inputs of a layer of floats.
    pub fn inputs_of(&self, name: &str) -> Result<usize> {
        Ok(self.shards.dims2(&format!("{name}.weight"))?.1)
    }

    /// A small tensor, in `f32` on the device.
    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let entry = self.claim_small(name, FLOATS, shape)?;
        Ok(match self.contents {
            Contents::Read => entry.floats()?.to_dtype(DType::F32)?.to_device(self.backend.device())?,
            _ => Tensor::ones(shape, DType::F32, self.backend.device())?,
        })
    }

    /// This rank's part of a vector.
    pub fn vector(&mut self, name: &str, own: Portion) -> Result<Tensor> {
        own.of(&self.tensor(name, &[own.total()])?)
    }

    /// The first `len` elements of a tensor of any shape, for vectors that some checkpoints reshape or pad.
    pub fn leading(&mut self, name: &str, len: usize) -> Result<Tensor> {
        let stored = self.shards.get(name)?.shape.clone();
        let shape = if stored.iter().product::<usize>() >= len { stored } else { vec![len] };
        Ok(self.tensor(name, &shape)?.flatten_all()?.narrow(0, 0, len)?)
    }

    /// The weights of a projection to one output, which is too small for its format to matter.
    pub fn single_row(&mut self, name: &str, inputs: usize) -> Result<Tensor> {
        let device = self.backend.device();
        Ok(match self.delicate(name, (1, inputs))?.weights {
            Weights::Unread { .. } => Tensor::zeros(inputs, DType::F32, device)?,
            weights => weights.to_f32(device)?.squeeze(0)?,
        })
    }

    pub fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(self.tensor(name, &[1])?.squeeze(0)?.to_scalar()?)
    }

    /// Integers, each of which must be below `limit`.
    pub fn indices(&mut self, name: &str, shape: &[usize], limit: usize) -> Result<Vec<u32>> {
        let entry = self.claim_small(name, &[Dtype::I64, Dtype::I32], shape)?;
        let values: Vec<i64> = match entry.dtype {
            _ if self.contents != Contents::Read => (0..limit as i64).cycle().take(shape.iter().product()).collect(),
            Dtype::I32 => entry.read::<i32>()?.into_iter().map(i64::from).collect(),
            _ => entry.read()?,
        };
        match values.iter().find(|&&value| !(0..limit as i64).contains(&value)) {
            Some(value) => Err(entry.error(format!("holds {value}, and may only count up to {}", limit - 1))),
            None => Ok(values.into_iter().map(|value| value as u32).collect()),
        }
    }

    pub fn norm(&mut self, name: &str, size: usize, eps: f32) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.tensor(&format!("{name}.weight"), &[size])?, eps })
    }

    /// For what is held at four bytes an element, even when only its header is there.
    fn claim_small(&mut self, name: &str, types: &[Dtype], shape: &[usize]) -> Result<Entry> {
        let (entry, elements) = (self.shards.claim(name, types, shape)?, shape.iter().product::<usize>());
        if elements > MAX_SMALL_ELEMENTS {
            return Err(entry.error(format!("has {elements} elements, far more than any model's")));
        }
        self.count(4 * elements);
        Ok(entry)
    }

    pub(super) fn count(&mut self, bytes: usize) {
        self.weight_bytes = self.weight_bytes.saturating_add(bytes as u64);
    }
}
