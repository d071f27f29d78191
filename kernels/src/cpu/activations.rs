//! Rows of activations, prepared for a product: normalized, and rounded to bytes for integer weights.

use super::math::inverse_rms;
use super::simd::{Floats, LANES, Simd};
use crate::Grouped;

/// Activations that share a scale. Twice as many would double the rounding's cost in KL divergence.
pub const BLOCK: usize = 32;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block {
    pub quads: [[i8; 4]; BLOCK / 4],
    pub scale: f32,
    /// The sum of the rounded activations from the start of the weight group through this block.
    /// A group's zero point costs one product with it.
    pub group_sum: f32,
}

/// The order in which an integer matrix takes its inputs: group by group, each padded to whole blocks.
#[derive(Clone, PartialEq)]
pub struct Layout {
    /// The input at each place, or [`crate::weights::PADDING`]. Absent when every input stays where it is.
    order: Option<Vec<u32>>,
    /// The number of blocks in each group.
    pub group_blocks: Vec<usize>,
    pub blocks: usize,
}

impl Layout {
    /// The layout, and the groups that it holds: those with any input.
    pub fn of(weights: &Grouped) -> (Self, Vec<usize>) {
        let (order, group_of_block) = weights.in_blocks(BLOCK);
        let (group_blocks, groups) = group_of_block.chunk_by(usize::eq).map(|blocks| (blocks.len(), blocks[0])).unzip();
        let in_place = order.iter().copied().eq(0..weights.inputs() as u32);
        (Self { blocks: group_of_block.len(), order: (!in_place).then_some(order), group_blocks }, groups)
    }

    /// `row` in this order, with zeros as padding. `spare` is used only if something has to move.
    pub fn arrange<'a, T: Copy + Default>(&self, row: &'a [T], spare: &'a mut Vec<T>) -> &'a [[T; BLOCK]] {
        let Some(order) = &self.order else { return row.as_chunks().0 };
        spare.clear();
        spare.extend(order.iter().map(|&input| row.get(input as usize).copied().unwrap_or_default()));
        spare.as_chunks().0
    }

    /// The inverse of [`Self::arrange`].
    pub fn restore(&self, arranged: impl Iterator<Item = f32>, row: &mut [f32]) {
        for (place, value) in arranged.enumerate() {
            let input = self.order.as_ref().map_or(place, |order| order[place] as usize);
            if let Some(slot) = row.get_mut(input) {
                *slot = value;
            }
        }
    }

    /// Rounds `row` to bytes, and hands over each block with its index.
    pub fn quantize<S: Simd>(&self, simd: S, row: &[f32], mut emit: impl FnMut(usize, Block)) {
        let mut spare = Vec::new();
        let mut blocks = self.arrange(row, &mut spare).iter().enumerate();
        simd.vectorize(
            #[inline(always)]
            || {
                for &count in &self.group_blocks {
                    let mut group_sum = 0.0;
                    for (index, values) in blocks.by_ref().take(count) {
                        let halves = values.as_chunks::<LANES>().0;
                        let (low, high) = (simd.load(&halves[0]), simd.load(&halves[1]));
                        let peak = low.max(high).max(simd.splat(0.0) - low.min(high)).largest().max(1e-30);
                        let (scale, inverse) = (peak / 127.0, simd.splat(127.0 / peak));
                        let (low, high) = ((low * inverse).round(), (high * inverse).round());
                        group_sum += (low + high).sum() * scale;
                        emit(index, Block { quads: bytemuck::cast([low.to_i8(), high.to_i8()]), scale, group_sum });
                    }
                }
            },
        );
    }
}

/// The rows that a matrix is multiplied with, end to end.
pub enum Activations {
    Float(Vec<f32>),
    Int(Vec<Block>),
}

pub fn rms_norm<S: Simd>(simd: S, row: &mut [f32], weight: &[f32], eps: f32) {
    simd.vectorize(
        #[inline(always)]
        || {
            let factor = inverse_rms(simd, row, eps);
            for (x, weight) in row.iter_mut().zip(weight) {
                *x = *x * factor * weight;
            }
        },
    );
}
