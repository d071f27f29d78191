//! Float weights, kept in the type that they came in and laid out as `[strip][input][panel][lane]`.

use std::ops::Range;

use candle_core::{Result, Tensor, WithDType};
use rayon::prelude::*;

use super::matrix::{PANELS, STRIP, StripRow, by_strip};
use super::memory::{Arena, Buffer};
use super::simd::{E4m3, Floats, LANES, Simd, Stored, prefetch};
use super::tile::{MAX_TILE_ROWS, accumulate, split_evenly, with_const};
use super::view::with_elements;
use crate::Grouped;

/// How many inputs ahead a tile asks for weights.
const PREFETCH_INPUTS: usize = 64;

type Column<E> = [[E; LANES]; PANELS];

pub struct FloatMatrix<E> {
    inputs: usize,
    columns: Buffer<Column<E>>,
    /// The inputs that share a scale: all of them, in a type that has no scales.
    groups: Vec<Range<usize>>,
    /// `[strip][group]`, if the type has them.
    scales: Buffer<Column<f32>>,
}

impl<E: Stored + WithDType> FloatMatrix<E> {
    pub fn new(weights: &Tensor, arena: &Arena) -> Result<Self> {
        let (outputs, inputs) = weights.dims2()?;
        let mut columns = arena.alloc(outputs.div_ceil(STRIP) * inputs)?;
        with_elements(weights, |weights| interleave(weights, inputs, &mut columns))?;
        Ok(Self { inputs, columns, groups: vec![0..inputs; 1], scales: arena.alloc(0)? })
    }
}

impl FloatMatrix<E4m3> {
    pub fn scaled(weights: &Grouped, arena: &Arena) -> Result<Self> {
        // A rank's part may start within a block, so they need not be of one size.
        let (mut inputs, mut groups, mut ids) = (0, Vec::new(), Vec::new());
        for members in weights.group_of_input.chunk_by(u32::eq) {
            groups.push(inputs..inputs + members.len());
            ids.push(members[0] as usize);
            inputs += members.len();
        }
        let mut columns = arena.alloc(weights.outputs.div_ceil(STRIP) * inputs)?;
        interleave(bytemuck::cast_slice(&weights.codes), inputs, &mut columns);
        let scales = by_strip(weights, &ids, arena, |at| weights.scales[at] * E4m3::LOADED_SMALLER_BY)?;
        Ok(Self { inputs, columns, groups, scales })
    }
}

/// The rows of `weights` are padded to whole 32-bit words if their elements are bytes.
fn interleave<E: Stored>(weights: &[E], inputs: usize, columns: &mut [Column<E>]) {
    let stride = if size_of::<E>() == 1 { inputs.next_multiple_of(4) } else { inputs };
    columns.par_chunks_mut(inputs).zip(weights.par_chunks(STRIP * stride)).for_each(|(columns, rows)| {
        for (input, column) in columns.iter_mut().enumerate() {
            for (slot, row) in column.as_flattened_mut().iter_mut().zip(rows.chunks_exact(stride)) {
                *slot = row[input];
            }
        }
    });
}

impl<E: Stored> FloatMatrix<E> {
    fn strip(&self, strip: usize) -> Strip<'_, E> {
        let groups = if E::SCALED { self.groups.len() } else { 0 };
        let (columns, scales) = (&self.columns[strip * self.inputs..][..self.inputs], &self.scales[strip * groups..]);
        Strip { columns, groups: &self.groups, scales }
    }

    pub fn multiply<S: Simd>(&self, simd: S, x: &[f32], rows: Range<usize>, strip: usize, out: &mut [StripRow]) {
        let strip = self.strip(strip);
        for tile_rows in split_evenly(rows.len(), MAX_TILE_ROWS) {
            let (x, out) = (&x[(rows.start + tile_rows.start) * self.inputs..], &mut out[tile_rows]);
            with_const!(R = out.len(), [1, 2, 3, 4, 5, 6], {
                if const { (R + 1) * PANELS < S::REGISTERS } {
                    tile::<S, E, R, PANELS>(simd, &strip, 0, x, out);
                } else {
                    (0..PANELS).for_each(|panel| tile::<S, E, R, 1>(simd, &strip, panel, x, out));
                }
            });
        }
    }

    /// Writes one output's weights to `row`.
    pub fn dequantize(&self, output: usize, row: &mut [f32]) {
        let (strip, lane) = (self.strip(output / STRIP), output % STRIP);
        for (group, inputs) in strip.groups.iter().enumerate() {
            let scale = if E::SCALED { strip.scales[group].as_flattened()[lane] } else { 1.0 };
            inputs.clone().for_each(|input| row[input] = strip.columns[input].as_flattened()[lane].into() * scale);
        }
    }
}

struct Strip<'a, E> {
    columns: &'a [Column<E>],
    groups: &'a [Range<usize>],
    scales: &'a [Column<f32>],
}

fn tile<S: Simd, E: Stored, const R: usize, const P: usize>(
    simd: S,
    strip: &Strip<E>,
    first_panel: usize,
    x: &[f32],
    out: &mut [StripRow],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            assert!(first_panel <= PANELS - P);
            let mut totals = [[simd.splat(0.0); P]; R];
            for (group, inputs) in strip.groups.iter().enumerate() {
                let (columns, mut sums) = (&strip.columns[inputs.clone()], [[simd.splat(0.0); P]; R]);
                accumulate(
                    simd,
                    &mut sums,
                    std::array::from_fn(|r| &x[r * strip.columns.len() + inputs.start..]),
                    columns.len(),
                    #[inline(always)]
                    |input, p| {
                        if p == 0 {
                            prefetch(columns.as_ptr().wrapping_add(input + PREFETCH_INPUTS));
                        }
                        E::load(simd, &columns[input][first_panel + p])
                    },
                );
                for r in 0..R {
                    for p in 0..P {
                        totals[r][p] = match E::SCALED {
                            true => sums[r][p].mul_add(simd.load(&strip.scales[group][first_panel + p]), totals[r][p]),
                            false => sums[r][p],
                        };
                    }
                }
            }
            for r in 0..R {
                for p in 0..P {
                    out[r][first_panel + p] = totals[r][p].to_array();
                }
            }
        },
    );
}
