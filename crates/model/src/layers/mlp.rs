//! Gated MLPs, in each of the ways that checkpoints store them.

use tallow_kernels::{Activation, FeedForward, Fused, GatedMlp, Projection, RowOps, Rows};

use super::Feed;
use crate::Result;
use crate::loader::{Cut, Loader};
use crate::portion::Portion;

#[derive(Clone, Copy)]
pub struct MlpSpec {
    pub width: usize,
    pub inner: usize,
    pub activation: Activation,
    pub biased: bool,
}

struct Dense {
    mlp: Box<dyn FeedForward>,
    scale: f32,
}

impl MlpSpec {
    /// The MLP of a dense layer.
    pub fn load(&self, loader: &mut Loader, name: &str) -> Result<Box<dyn Feed>> {
        self.load_scaled(loader, name, 1.0)
    }

    pub fn load_scaled(&self, loader: &mut Loader, name: &str, scale: f32) -> Result<Box<dyn Feed>> {
        let inner = loader.seat().deal_channels(self.inner);
        Ok(Box::new(Dense { mlp: loader.backend.mlp(self.read(loader, name, inner)?)?, scale: scale * inner.weight() }))
    }

    fn read(&self, loader: &mut Loader, name: &str, inner: Portion) -> Result<GatedMlp> {
        let one =
            |loader: &mut Loader, name: &str, dims| Ok(vec![loader.biased_projection(name, dims, self.biased)?]);
        Ok(self.read_with(loader, name, inner, one)?.swap_remove(0))
    }

    /// This rank's experts, which releases may stack in a tensor for each matrix, and quantizers write one by one.
    pub(super) fn read_many(
        &self,
        loader: &mut Loader,
        name: &str,
        own: Portion,
        inner: Portion,
    ) -> Result<Vec<GatedMlp>> {
        if loader.has_tensor(&format!("{name}.down_proj")) {
            return self.read_with(loader, name, inner, |loader, name, dims| loader.stack(name, own, dims));
        }
        let read = |loader: &mut Loader, index| self.read(loader, &format!("{name}.{index}"), inner);
        let mut others = (0..own.total()).filter(|index| !own.range().contains(index));
        loader.pass_over(|loader| others.try_for_each(|index| read(loader, index).map(drop)))?;
        own.range().map(|index| read(loader, index)).collect()
    }

    /// `read` gives the matrices of one name, one for each MLP. Gate and up may be two matrices, the halves of
    /// `gate_up_proj`, or the even and odd rows of `w13`.
    fn read_with(
        &self,
        loader: &mut Loader,
        name: &str,
        inner: Portion,
        read: impl Fn(&mut Loader, &str, Cut) -> Result<Vec<Projection>>,
    ) -> Result<Vec<GatedMlp>> {
        let (width, activation, name) = (self.width.into(), self.activation, |part: &str| format!("{name}.{part}"));
        let fused = [("gate_up_proj", inner.sections([1, 1, 0]), inner.len(), 1), ("w13", inner.times(2), 1, 2)];
        let fused =
            fused.into_iter().find(|(part, ..)| loader.has_layer(&name(part)) || loader.has_tensor(&name(part)));
        let pairs: Vec<_> = if let Some((part, outputs, first_up, stride)) = fused {
            let pick = |both: &Projection, first| both.outputs((first..).step_by(stride).take(inner.len()));
            let split = |both: Projection| Ok((pick(&both, 0)?, pick(&both, first_up)?));
            read(loader, &name(part), (outputs, width))?.into_iter().map(split).collect::<Result<_>>()?
        } else {
            let gates = read(loader, &name("gate_proj"), (inner, width))?;
            gates.into_iter().zip(read(loader, &name("up_proj"), (inner, width))?).collect()
        };
        let downs = read(loader, &name("down_proj"), (width, inner))?;
        Ok(pairs.into_iter().zip(downs).map(|((gate, up), down)| GatedMlp { gate, up, down, activation }).collect())
    }
}

impl Feed for Dense {
    fn forward(&self, x: &Rows, _: &[u32], fused: Fused, _: &dyn RowOps) -> candle_core::Result<Rows> {
        self.mlp.forward(x, Fused { scale: fused.scale * self.scale, ..fused })
    }
}
