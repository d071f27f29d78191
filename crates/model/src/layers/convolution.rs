//! Short causal convolutions, whose last inputs live in a slot.

use candle_core::Tensor;
use tallow_kernels::{Convolution, Rows};

use super::Step;
use crate::loader::Loader;
use crate::portion::Portion;
use crate::{LayerState, Result};

pub struct ShortConvolution {
    op: Convolution,
    slots: usize,
}

impl ShortConvolution {
    /// `silu(convolution(x))`. Each of `names` has `channels` channels, and they lie side by side.
    pub fn activated(loader: &mut Loader, names: &[String], channels: Portion, taps: usize) -> Result<Self> {
        let taps = read_taps(loader, names, channels, taps)?;
        Self::new(loader, Convolution { taps, silu: true })
    }

    /// `x + convolution(x)`
    pub fn residual(loader: &mut Loader, names: &[String], channels: Portion, taps: usize) -> Result<Self> {
        let weights = read_taps(loader, names, channels, taps)?;
        let identity = Tensor::from_iter((1..=taps).map(|tap| f32::from(tap == taps)), weights.device())?;
        Self::new(loader, Convolution { taps: weights.broadcast_add(&identity.unsqueeze(1)?)?, silu: false })
    }

    fn new(loader: &mut Loader, op: Convolution) -> Result<Self> {
        Ok(Self { slots: loader.declare(LayerState::Slot(op.slot_len()?)), op })
    }

    pub fn forward(&self, x: &Rows, residual: Option<&Rows>, step: &mut Step) -> candle_core::Result<Rows> {
        step.state.slots[self.slots].convolve(&self.op, x, residual, step.batch)
    }
}

fn read_taps(loader: &mut Loader, names: &[String], channels: Portion, taps: usize) -> Result<Tensor> {
    if taps < 2 {
        return Err(loader.settings.error("a convolution's kernel size must be at least 2"));
    }
    let parts =
        names.iter().map(|name| channels.of(&loader.tensor(&format!("{name}.weight"), &[channels.total(), 1, taps])?));
    Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?.squeeze(1)?.t()?.contiguous()?)
}
