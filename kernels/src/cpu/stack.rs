//! Matrices that read the same input, and so are multiplied in one pass over the threads.

use candle_core::{Result, bail};

use super::matrix::{Matrix, STRIP};
use super::memory::Arena;
use crate::{Activation, Projection};

pub struct Stack {
    pub parts: Vec<Matrix>,
    /// For each part, the first part that takes activations in the same form.
    pub same_input_as: Vec<usize>,
    /// The part and the strip behind each task, and the column where its results go.
    pub strips: Vec<(usize, usize, usize)>,
    /// What joins the two parts of a gated pair.
    pub activation: Option<Activation>,
    pub inputs: usize,
    pub outputs: usize,
}

impl Stack {
    /// The parts' outputs lie side by side.
    pub fn new(parts: Vec<Projection>, arena: &Arena) -> Result<Self> {
        let parts = parts.into_iter().map(|part| Matrix::new(part, arena)).collect::<Result<Vec<_>>>()?;
        let Some(inputs) = parts.first().map(|part| part.inputs).filter(|&n| parts.iter().all(|part| part.inputs == n))
        else {
            bail!("stacked projections must agree on the size of their input")
        };
        let first_alike = |own: usize| (0..own).find(|&other| parts[other].layout() == parts[own].layout());
        let same_input_as = (0..parts.len()).map(|own| first_alike(own).unwrap_or(own)).collect();
        let (mut strips, mut outputs) = (Vec::new(), 0);
        for (index, part) in parts.iter().enumerate() {
            strips.extend((0..part.outputs.div_ceil(STRIP)).map(|strip| (index, strip, outputs + strip * STRIP)));
            outputs += part.outputs;
        }
        Ok(Self { parts, same_input_as, strips, activation: None, inputs, outputs })
    }

    /// The output is `activation(gate, up)`.
    pub fn gated(gate: Projection, up: Projection, activation: Activation, arena: &Arena) -> Result<Self> {
        let mut stack = Self::new(vec![gate, up], arena)?;
        if stack.parts[0].outputs != stack.parts[1].outputs {
            bail!("a gate must be as wide as what it gates");
        }
        stack.strips.retain(|&(part, ..)| part == 0);
        Ok(Self { activation: Some(activation), outputs: stack.parts[0].outputs, ..stack })
    }

    /// Jobs that run together must be of one size.
    pub fn check_alike<'a>(stacks: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let mut sizes = stacks.into_iter().map(|stack| (stack.inputs, stack.outputs));
        if !sizes.next().is_some_and(|first| sizes.all(|size| size == first)) {
            bail!("expected one or more matrices of one size");
        }
        Ok(())
    }
}
