//! Matrices by name: each rank's part of them, in the checkpoint's format or rounded at load.

use tallow_kernels::{Bits, Levels, Linear, Projection, Weights};

use super::rounded::{GROUP_SIZE, Rounder};
use super::{Contents, Loader, invent_matrix};
use crate::Result;
use crate::checkpoint::{Entry, FLOATS, Form, Window, stack_outputs};
use crate::portion::Portion;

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
}
