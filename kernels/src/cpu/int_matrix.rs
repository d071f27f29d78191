//! Integer weights, rearranged so that a product reads them as one stream.
//!
//! Outputs come in *panels* of 16, one to a lane, and *strips* of two panels. For each block of 32 inputs a panel
//! has `bits` cache lines, in which a lane's four bytes belong to four consecutive inputs: a *quad*.
//!
//! 4-bit floats come this way too: doubled, they are integers, which a table lookup gives.

use std::ops::Range;

use candle_core::Result;
use half::f16;
use rayon::prelude::*;

use super::activations::{BLOCK, Block, Layout};
use super::int_tile::{E2M1_ZERO, Prefetch, Strip, pack_lane, tile, unpack_quad};
use super::matrix::{PANELS, STRIP, StripRow, by_strip};
use super::memory::{Arena, Buffer};
use super::simd::{LANES, Line, Portable, Simd};
use super::tile::{MAX_TILE_ROWS, split_evenly, with_const};
use crate::{Grouped, Levels};

/// Evaluates `$body` with the constants `BITS` and `E2M1` describing `$levels`.
macro_rules! with_levels {
    ($levels:expr, $bits:ident, $e2m1:ident => $body:expr) => {
        if $levels == Levels::E2m1 {
            const $e2m1: bool = true;
            const $bits: usize = 4;
            $body
        } else {
            const $e2m1: bool = false;
            with_const!($bits = $levels.bits().count(), [3, 4, 8], $body)
        }
    };
}

pub struct IntMatrix {
    levels: Levels,
    pub layout: Layout,
    /// `[strip][block][panel][bits]`
    lines: Buffer<Line>,
    /// `[strip][group]`, in units of `scale_unit`.
    scales: Buffer<[[f16; LANES]; PANELS]>,
    /// A power of two that puts the scales in the middle of `f16`'s range, so that 16-bit ones are kept exactly.
    scale_unit: f32,
    /// As `scales`, or a single entry if all zero points are equal.
    zeros: Buffer<[[u8; LANES]; PANELS]>,
}

impl IntMatrix {
    pub fn new(weights: &Grouped, arena: &Arena) -> Result<Self> {
        let (layout, groups) = Layout::of(weights);
        let (levels, bits, strips) = (weights.levels, weights.levels.bits(), weights.outputs.div_ceil(STRIP));

        let strip_lines = layout.blocks * PANELS * bits.count();
        let mut lines = arena.alloc::<Line>(strips * strip_lines)?;
        lines.par_chunks_mut(strip_lines).enumerate().for_each(|(strip, lines)| {
            with_const!(BITS = bits.count(), [3, 4, 8], pack_strip::<BITS>(weights, &layout, strip, lines));
        });

        let largest = weights.scales.iter().fold(1e-30, |largest, scale| scale.abs().max(largest));
        let scale_unit = (largest.log2().ceil() - 15.0).exp2();
        let scales = by_strip(weights, &groups, arena, |at| f16::from_f32(weights.scales[at] / scale_unit))?;
        let (first_zero, step) = if levels == Levels::E2m1 { (E2M1_ZERO, 0.5) } else { (weights.zeros[0], 1.0) };
        let zeros = if weights.zeros.iter().all(|&zero| zero == weights.zeros[0]) {
            let mut shared = arena.alloc(1)?;
            shared[0] = [[first_zero; LANES]; PANELS];
            shared
        } else {
            by_strip(weights, &groups, arena, |at| weights.zeros[at])?
        };
        Ok(Self { levels, layout, lines, scales, scale_unit: scale_unit * step, zeros })
    }

    fn strip<const BITS: usize>(&self, strip: usize) -> Strip<'_, BITS> {
        let (blocks, groups) = (self.layout.blocks, self.layout.group_blocks.len());
        let shared_zeros = self.zeros.len() == 1;
        Strip {
            blocks: &self.lines.as_chunks::<BITS>().0.as_chunks().0[strip * blocks..][..blocks],
            group_blocks: &self.layout.group_blocks,
            scales: &self.scales[strip * groups..][..groups],
            scale_unit: self.scale_unit,
            zeros: if shared_zeros { &self.zeros } else { &self.zeros[strip * groups..][..groups] },
        }
    }

    pub fn multiply<S: Simd>(&self, simd: S, x: &[Block], rows: Range<usize>, strip: usize, out: &mut [StripRow]) {
        let x = &x[rows.start * self.layout.blocks..rows.end * self.layout.blocks];
        with_levels!(self.levels, BITS, E2M1 => multiply_strip::<S, BITS, E2M1>(simd, &self.strip(strip), x, out));
    }

    /// Writes one output's weights to `row`.
    pub fn dequantize(&self, output: usize, row: &mut [f32]) {
        let (panel, lane) = (output % STRIP / LANES, output % LANES);
        with_levels!(self.levels, BITS, E2M1 => {
            let strip = self.strip::<BITS>(output / STRIP);
            let groups = strip.group_blocks.iter().enumerate().flat_map(|(group, &n)| std::iter::repeat_n(group, n));
            let weights = strip.blocks.iter().zip(groups).flat_map(|(block, group)| {
                let scale = strip.scales[group][panel][lane].to_f32() * self.scale_unit;
                let zero = f32::from(strip.zeros(group)[panel][lane]);
                let quad = move |quad| unpack_quad::<_, BITS, E2M1>(Portable, &block[panel], quad)[lane];
                let codes = (0..BLOCK / 4).map(quad).flat_map(u32::to_le_bytes);
                codes.map(move |code| (f32::from(code) - zero) * scale)
            });
            self.layout.restore(weights, row);
        });
    }
}

fn pack_strip<const BITS: usize>(weights: &Grouped, layout: &Layout, strip: usize, lines: &mut [Line]) {
    let blocks = lines.as_chunks_mut::<BITS>().0.as_chunks_mut::<PANELS>().0;
    let (mut codes, mut spare) = (vec![0; weights.inputs()], Vec::new());
    for (column, output) in (strip * STRIP..weights.outputs).take(STRIP).enumerate() {
        weights.unpack_row(output, &mut codes);
        for (block, codes) in blocks.iter_mut().zip(layout.arrange(&codes, &mut spare)) {
            for (line, packed) in block[column / LANES].iter_mut().zip(pack_lane::<BITS>(bytemuck::cast(*codes))) {
                line.0[column % LANES] = packed;
            }
        }
    }
}

/// Covers the rows of `x` with the largest tiles that stay in registers.
fn multiply_strip<S: Simd, const BITS: usize, const E2M1: bool>(
    simd: S,
    strip: &Strip<BITS>,
    x: &[Block],
    out: &mut [StripRow],
) {
    let (blocks, roomy) = (strip.blocks.len(), S::REGISTERS >= 32);
    let tiles = split_evenly(x.len() / blocks, if roomy { MAX_TILE_ROWS } else { 4 });
    let whole_strip = roomy || x.len() == blocks;
    let mut prefetch = Prefetch::new(strip, tiles.len() * if whole_strip { 1 } else { PANELS });
    for rows in tiles {
        let (x, out) = (&x[rows.start * blocks..rows.end * blocks], &mut out[rows.clone()]);
        if roomy {
            with_const!(
                R = rows.len(),
                [1, 2, 3, 4, 5, 6],
                tile::<S, BITS, E2M1, R, 2>(simd, strip, 0, x, &mut prefetch, out)
            );
        } else if whole_strip {
            tile::<S, BITS, E2M1, 1, 2>(simd, strip, 0, x, &mut prefetch, out);
        } else {
            for panel in 0..PANELS {
                with_const!(
                    R = rows.len(),
                    [2, 3, 4],
                    tile::<S, BITS, E2M1, R, 1>(simd, strip, panel, x, &mut prefetch, out)
                );
            }
        }
    }
}
