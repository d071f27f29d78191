//! Parts of matrices, so that a rank reads only its own.

use std::ops::Range;

use candle_core::{Context, Tensor};
use rayon::prelude::*;
use tallow_kernels::{Bits, Grouped, Weights};

use crate::Result;

/// So many codes fill whole words, in any format and along either axis.
const ALIGNMENT: usize = 32;

#[derive(PartialEq)]
pub struct Window {
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

impl Window {
    /// This part of a quantized matrix. `read` is asked for a window that starts at whole words.
    pub fn grouped(&self, dims: (usize, usize), read: impl FnOnce(&Self) -> Result<Grouped>) -> Result<Weights> {
        let widen = |range: &Range<usize>, len| {
            range.start / ALIGNMENT * ALIGNMENT..range.end.next_multiple_of(ALIGNMENT).min(len)
        };
        let wide = Self { outputs: widen(&self.outputs, dims.0), inputs: widen(&self.inputs, dims.1) };
        let matrix = read(&wide)?;
        if *self == wide && self.inputs.len() == dims.1 {
            return Ok(Weights::Grouped(matrix));
        }
        let within = |own: &Range<usize>, wide: Range<usize>| own.start - wide.start..own.end - wide.start;
        Ok(Weights::Grouped(
            Self { outputs: within(&self.outputs, wide.outputs), inputs: within(&self.inputs, wide.inputs) }
                .cut(&matrix),
        ))
    }

    /// The words of an output's stream that hold these inputs.
    pub fn words(&self, bits: Bits) -> Range<usize> {
        bits.words(self.inputs.start)..bits.words(self.inputs.end)
    }

    /// Takes this window's `codes`, in a matrix that otherwise describes the whole.
    pub fn describe(&self, whole: Grouped) -> Grouped {
        fn keep<T>(mut list: Vec<T>, range: &Range<usize>, each: usize) -> Vec<T> {
            list.truncate(range.end * each);
            list.drain(..range.start * each);
            list
        }
        let groups = whole.groups();
        Grouped {
            outputs: self.outputs.len(),
            group_of_input: keep(whole.group_of_input, &self.inputs, 1),
            scales: keep(whole.scales, &self.outputs, groups),
            zeros: keep(whole.zeros, &self.outputs, groups),
            ..whole
        }
    }

    /// Keeps only the groups that these inputs are in. No weight changes, even where a group is cut.
    fn cut(&self, matrix: &Grouped) -> Grouped {
        let (bits, old_groups) = (matrix.levels.bits(), &matrix.group_of_input[self.inputs.clone()]);
        let mut groups = old_groups.to_vec();
        groups.sort_unstable();
        groups.dedup();
        let words = bits.words(self.inputs.len());
        let mut codes = vec![0; self.outputs.len() * words];
        codes.par_chunks_mut(words).zip(self.outputs.clone()).for_each(|(stream, output)| {
            let mut row = vec![0; matrix.inputs()];
            matrix.unpack_row(output, &mut row);
            bits.pack(&row[self.inputs.clone()], stream);
        });
        let places = self
            .outputs
            .clone()
            .flat_map(|output| groups.iter().map(move |&group| output * matrix.groups() + group as usize));
        let (scales, zeros) = places.map(|at| (matrix.scales[at], matrix.zeros[at])).unzip();
        let group_of_input = old_groups.iter().map(|old| groups.partition_point(|group| group < old) as u32).collect();
        Grouped { levels: matrix.levels, outputs: self.outputs.len(), group_of_input, codes, scales, zeros }
    }
}

/// Joins windows of one matrix that have the same inputs.
pub fn stack_outputs(parts: Vec<Weights>) -> Result<Weights> {
    let mut parts = parts.into_iter();
    let first = parts.next().context("a matrix has no outputs")?;
    Ok(parts.try_fold(first, |above, below| match (above, below) {
        (Weights::Float(above), Weights::Float(below)) => Tensor::cat(&[above, below], 0).map(Weights::Float),
        (Weights::Grouped(mut above), Weights::Grouped(below)) => {
            above.outputs += below.outputs;
            above.codes.extend(below.codes);
            above.scales.extend(below.scales);
            above.zeros.extend(below.zeros);
            Ok(Weights::Grouped(above))
        }
        _ => candle_core::bail!("the parts of a matrix differ in format"),
    })?)
}
