//! Tensors by name.

use candle_core::{DType, Tensor};
use safetensors::Dtype;
use tallow_kernels::{Bits, Levels, Linear, Projection, RmsNorm, Weights};

use super::rounded::{GROUP_SIZE, Rounder};
use super::{Contents, Loader, invent_matrix};
use crate::Result;
use crate::checkpoint::{Entry, FLOATS, Form, Window, stack_outputs};
use crate::portion::Portion;

const MAX_SMALL_ELEMENTS: usize = 1 << 25;

/// `(outputs, inputs)`: each a length, or the [`Portion`] that this rank reads.
pub trait Dims {
    fn cut(self) -> Cut;
}

pub type Cut = (Portion, Portion);

impl<O: Into<Portion>, I: Into<Portion>> Dims for (O, I) {
    fn cut(self) -> Cut {
        (self.0.into(), self.1.into())
    }
}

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

    fn has_quantized_layer(&self, name: &str) -> bool {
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

    /// A bias is used if it is there, as some quantizers always write one.
    pub fn projection(&mut self, name: &str, dims: impl Dims) -> Result<Projection> {
        self.biased_projection(name, dims, false)
    }

    /// As [`Self::projection`], and fails without a bias if `biased`.
    pub fn biased_projection(&mut self, name: &str, dims: impl Dims, biased: bool) -> Result<Projection> {
        self.projection_at(self.options.quantize, name, dims.cut(), biased)
    }

    pub fn linear(&mut self, name: &str, dims: impl Dims) -> Result<Box<dyn Linear>> {
        Ok(self.backend.linear(vec![self.projection(name, dims)?])?)
    }

    /// A matrix such as a router's is tiny, and its near ties decide much, so it is never quantized here.
    pub fn delicate(&mut self, name: &str, dims: impl Dims) -> Result<Projection> {
        self.projection_at(None, name, dims.cut(), false)
    }

    /// An embedding or output head. Quantizers leave these as floats, where they would be a fifth of what each
    /// token reads, so a quantized model holds them at 8 bits.
    pub fn vocabulary(&mut self, name: &str, dims: impl Dims) -> Result<Projection> {
        let quantized = self.format.is_quantized() || self.options.quantize.is_some();
        self.projection_at(
            (quantized && !self.options.float_vocabulary).then_some(Bits::Eight),
            name,
            dims.cut(),
            false,
        )
    }

    /// Some of the matrices of a float tensor that holds many.
    pub fn stack(&mut self, name: &str, own: Portion, (outputs, inputs): Cut) -> Result<Vec<Projection>> {
        let stack = self.shards.claim(name, FLOATS, &[own.total(), outputs.total(), inputs.total()])?;
        let entries = stack.unstack().skip(own.range().start).take(own.len());
        entries.map(|entry| Ok(self.floats(entry, self.options.quantize, (outputs, inputs))?.into())).collect()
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

    fn projection_at(&mut self, bits: Option<Bits>, name: &str, cut: Cut, biased: bool) -> Result<Projection> {
        let dims = (cut.0.total(), cut.1.total());
        let weights = if self.has_quantized_layer(name) {
            let packed = self.format.claim(&mut self.shards, name, dims)?;
            self.read(packed.form, cut, |_, window| window.grouped(dims, &packed.read))?
        } else {
            let entry = self.shards.claim(&format!("{name}.weight"), FLOATS, &[dims.0, dims.1])?;
            self.floats(entry, bits, cut)?
        };
        let bias = format!("{name}.bias");
        let bias = (biased || self.shards.has(&bias)).then(|| self.vector(&bias, cut.0)).transpose()?;
        // Of the ranks that split the inputs, one adds it.
        Ok(Projection { weights, bias: bias.filter(|_| cut.1.range().start == 0) })
    }

    fn floats(&mut self, entry: Entry, bits: Option<Bits>, cut: Cut) -> Result<Weights> {
        let part = |window: &Window| entry.part(window.outputs.clone(), window.inputs.clone());
        let Some(bits) = bits else {
            return self
                .read(Form::Float(entry.float_type()), cut, |_, window| part(window).floats().map(Weights::Float));
        };
        // Rounding here always gives zero points, a byte each.
        self.count(cut.0.len() * cut.1.len().div_ceil(GROUP_SIZE));
        let dims = (cut.0.total(), cut.1.total());
        let form = Form::Grouped { levels: Levels::Integers(bits), groups: dims.1.div_ceil(GROUP_SIZE) };
        self.read(form, cut, |rounder, window| window.grouped(dims, |window| rounder.round(&part(window), bits)))
    }

    fn read(
        &mut self,
        form: Form,
        (outputs, inputs): Cut,
        read: impl Fn(&mut Rounder, &Window) -> Result<Weights>,
    ) -> Result<Weights> {
        let form = form.narrowed(inputs.len(), inputs.total());
        self.count(form.bytes(outputs.len(), inputs.len()));
        let (done, total) = self.shards.progress();
        self.options.progress.inspect(|progress| progress(done, total));
        let section = |outputs| read(&mut self.rounder, &Window { outputs, inputs: inputs.range() });
        match self.contents {
            Contents::Read => {
                self.options.ranks().map_or(Ok(()), |ranks| ranks.alarm.check())?;
                stack_outputs(outputs.ranges().into_iter().map(section).collect::<Result<_>>()?)
            }
            Contents::Skip => Ok(Weights::Unread { outputs: outputs.len(), inputs: inputs.len() }),
            Contents::Invent => invent_matrix(form, outputs.len(), inputs.len()),
        }
    }

    fn count(&mut self, bytes: usize) {
        self.weight_bytes = self.weight_bytes.saturating_add(bytes as u64);
    }
}
