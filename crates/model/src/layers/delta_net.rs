//! Linear attention by the gated delta rule: Qwen's Gated DeltaNet and Kimi's KDA.

use tallow_kernels::{DeltaRule, Fused, Gate, Linear, Projection, RmsNorm, Rows};

use super::{Heads, Outputs, ShortConvolution, Split, Step};
use crate::loader::Loader;
use crate::{LayerState, Result};

/// The families name and shape these differently, so each reads them itself.
pub struct DeltaNetParts {
    /// Queries, keys and values, in one projection or several.
    pub qkv: Vec<Projection>,
    pub convolution: ShortConvolution,
    pub rule: DeltaRule,
    pub decay: Projected,
    pub strength: Projection,
    /// Each head's result is normalized, and then gated.
    pub norm: RmsNorm,
    pub gate: (Projected, Gate),
}

/// A projection of the layer's input, and a second after it if it is of low rank.
pub struct Projected(pub Projection, pub Option<Box<dyn Linear>>);

struct DeltaNet {
    input: Split,
    qkv_parts: usize,
    convolution: ShortConvolution,
    rule: DeltaRule,
    decay_up: Option<Box<dyn Linear>>,
    norm: RmsNorm,
    gate_up: Option<Box<dyn Linear>>,
    gate: Gate,
    slots: usize,
}

impl DeltaNetParts {
    pub fn assemble(self, loader: &mut Loader) -> Result<Box<dyn Heads>> {
        let Self { qkv, convolution, rule, decay: Projected(decay, decay_up), strength, norm, gate } = self;
        let ((Projected(gate_down, gate_up), gate), qkv_parts) = (gate, qkv.len());
        let input = Split::new(loader.backend, qkv.into_iter().chain([decay, strength, gate_down]))?;
        let slots = loader.declare(LayerState::Slot(rule.slot_len()));
        Ok(Box::new(DeltaNet { input, qkv_parts, convolution, rule, decay_up, norm, gate_up, gate, slots }))
    }
}

impl Heads for DeltaNet {
    fn forward(&self, x: &Rows, norm: &RmsNorm, step: &mut Step) -> candle_core::Result<Rows> {
        let mut outputs = self.input.forward(x, Fused::norm(norm))?;
        let qkv = self.convolution.forward(&outputs.take_joined(self.qkv_parts)?, None, step)?;
        let (decays, strengths) = (expand(&mut outputs, &self.decay_up)?, outputs.take()?);
        let heads = step.state.slots[self.slots].delta_rule(&self.rule, &qkv, [&decays, &strengths], step.batch)?;
        step.ops.gate(&step.ops.norm(&heads, &self.norm)?, &expand(&mut outputs, &self.gate_up)?, self.gate)
    }
}

fn expand(outputs: &mut Outputs, up: &Option<Box<dyn Linear>>) -> candle_core::Result<Rows> {
    let first = outputs.take()?;
    match up {
        Some(up) => up.forward(&first, Fused::NONE),
        None => Ok(first),
    }
}
