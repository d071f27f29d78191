//! Rearranges weights into the tiles that `tile.h` describes.

use candle_core::{DType, Result, bail};
use half::bf16;
use rayon::prelude::*;

use super::abi::{Address, Format, Matrices, SPAN_INPUTS, STRIP_OUTPUTS, TILE_INPUTS, WARP};
use crate::cpu::transpose;
use crate::weights::PADDING;
use crate::{Bits, Grouped, Levels, Projection, Weights};

const TILE_SPANS: usize = TILE_INPUTS / SPAN_INPUTS;
const HALF_STRIP: usize = STRIP_OUTPUTS / 2;

/// A projection on its way to the device.
pub struct Part {
    pub outputs: usize,
    pub layout: Layout,
    pub bias: Option<Vec<f32>>,
    values: Values,
}

enum Values {
    Floats(Vec<bf16>),
    /// With the group of each span of columns.
    Codes(Grouped, Vec<usize>),
}

/// What parts must have in common to share a launch.
#[derive(Clone, PartialEq)]
pub struct Layout {
    pub format: Format,
    pub inputs: usize,
    /// The input in each column, so that no span has two groups. `None` if they are in order as they are.
    pub columns: Option<Vec<i32>>,
}

/// Parts as one matrix: one above the other, or two that take turns by half a strip.
pub struct Matrix {
    pub parts: Vec<Part>,
    pub interleaved: bool,
}

impl Part {
    pub fn new(Projection { weights, bias }: Projection) -> Result<Self> {
        let (outputs, inputs) = weights.dims()?;
        let (format, columns, values) = match weights {
            Weights::Float(floats) => {
                (Format::Bf16, None, Values::Floats(floats.to_dtype(DType::BF16)?.flatten_all()?.to_vec1()?))
            }
            Weights::Grouped(grouped) => {
                let (columns, groups) = arrange(&grouped);
                (Format::of(grouped.levels), columns, Values::Codes(grouped, groups))
            }
            Weights::Transposed(original) => return Self::new(Projection { weights: transpose(&original)?, bias }),
            Weights::Unread { .. } => bail!("the weights have not been read"),
        };
        let bias = bias.map(|bias| bias.reshape(outputs)?.to_vec1()).transpose()?;
        Ok(Self { outputs, layout: Layout { format, inputs, columns }, bias, values })
    }

    /// Writes an output's codes, or floats, in the order of the columns.
    fn read(&self, output: usize, row: &mut [u16]) {
        let inputs = self.layout.inputs;
        match &self.values {
            Values::Floats(floats) => {
                row[..inputs].copy_from_slice(bytemuck::cast_slice(&floats[output * inputs..][..inputs]))
            }
            Values::Codes(grouped, _) => {
                let mut codes = vec![0; inputs];
                grouped.unpack_row(output, &mut codes);
                match &self.layout.columns {
                    None => row.iter_mut().zip(codes).for_each(|(to, code)| *to = code.into()),
                    Some(columns) => {
                        let filled = row.iter_mut().zip(columns).filter(|&(_, &input)| input as u32 != PADDING);
                        filled.for_each(|(to, &input)| *to = codes[input as usize].into());
                    }
                }
            }
        }
    }

    fn codes(&self) -> Option<(&Grouped, &[usize])> {
        match &self.values {
            Values::Codes(grouped, groups) => Some((grouped, groups)),
            Values::Floats(_) => None,
        }
    }

    /// The scale and the offset of an output's span.
    fn factors(&self, output: usize, span: usize) -> Option<[bf16; 2]> {
        let (grouped, groups) = self.codes()?;
        let at = output * grouped.groups() + groups.get(span)?;
        Some([bf16::from_f32(grouped.scales[at]), self.layout.format.offset(grouped.zeros[at])])
    }
}

/// The input in each column, with groups padded to spans and the whole to tiles; and the group of each span.
fn arrange(weights: &Grouped) -> (Option<Vec<i32>>, Vec<usize>) {
    let (mut order, groups) = weights.in_blocks(SPAN_INPUTS);
    order.resize(order.len().next_multiple_of(TILE_INPUTS), PADDING);
    let is_in_order = (0..weights.inputs() as u32).zip(&order).all(|(input, &column)| input == column);
    ((!is_in_order).then(|| bytemuck::cast_vec(order)), groups)
}

impl Format {
    fn of(levels: Levels) -> Self {
        match levels {
            Levels::Integers(Bits::Three) => Self::Int3,
            Levels::Integers(Bits::Four) => Self::Int4,
            Levels::Integers(Bits::Eight) => Self::Int8,
            Levels::E2m1 => Self::E2m1,
            Levels::E4m3 => Self::E4m3,
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::Int3 => 3,
            Self::Int4 | Self::E2m1 => 4,
            Self::Int8 | Self::E4m3 => 8,
            Self::Bf16 => 16,
        }
    }

    /// What takes an integer code from where unpacking leaves it to its distance from `zero`. It is exact.
    fn offset(self, zero: u8) -> bf16 {
        bf16::from_f32(if self == Self::Int8 { 128.0 } else { -128.0 } - f32::from(zero))
    }
}

impl Layout {
    pub fn padded(&self) -> usize {
        self.columns.as_ref().map_or(self.inputs.next_multiple_of(TILE_INPUTS), Vec::len)
    }

    /// The smallest tiles that can hold all of these matrices, which have this layout and one size.
    pub fn tiling(&self, matrices: &[&Matrix]) -> Matrices {
        let codes = || matrices.iter().flat_map(|matrix| &matrix.parts).filter_map(Part::codes);
        let shares_scales = |shift: usize| {
            codes()
                .flat_map(|(_, groups)| groups.chunks(1 << shift))
                .all(|run| run.iter().all(|&group| group == run[0]))
        };
        let scale_shift = (1..=TILE_SPANS.ilog2() as usize).rfind(|&shift| shares_scales(shift)).unwrap_or(0);
        let mut zeros = codes().flat_map(|(grouped, _)| &grouped.zeros);
        let zero = zeros.next().copied().unwrap_or(0);
        let has_offsets = zeros.any(|&other| other != zero);
        let tables = if self.format == Format::Bf16 { 0 } else { 1 + usize::from(has_offsets) };
        let tile_bits = STRIP_OUTPUTS * (TILE_INPUTS * self.format.bits() + tables * (TILE_SPANS >> scale_shift) * 16);
        Matrices {
            tiles: Address::default(),
            strips: matrices[0].strips(),
            strip_tiles: self.padded() / TILE_INPUTS,
            tile_bytes: tile_bits / 8,
            scale_shift,
            has_offsets,
            offset: pair([self.format.offset(zero).to_bits(); 2]),
        }
    }
}

impl Matrix {
    pub fn layout(&self) -> &Layout {
        &self.parts[0].layout
    }

    pub fn outputs(&self) -> usize {
        if self.interleaved { self.parts[0].outputs } else { self.parts.iter().map(|part| part.outputs).sum() }
    }

    pub fn strips(&self) -> usize {
        self.outputs().div_ceil(if self.interleaved { HALF_STRIP } else { STRIP_OUTPUTS })
    }

    /// The part and the output that a packed row is, unless it is padding.
    pub fn source(&self, mut row: usize) -> Option<(&Part, usize)> {
        if self.interleaved {
            let (part, output) =
                (&self.parts[row / HALF_STRIP % 2], row / STRIP_OUTPUTS * HALF_STRIP + row % HALF_STRIP);
            return (output < part.outputs).then_some((part, output));
        }
        for part in &self.parts {
            match row.checked_sub(part.outputs) {
                Some(rest) => row = rest,
                None => return Some((part, row)),
            }
        }
        None
    }

    pub fn pack(&self, tiling: &Matrices) -> Vec<u32> {
        let (tile_words, padded, bits) = (tiling.tile_bytes / 4, self.layout().padded(), self.layout().format.bits());
        let mut words = vec![0; tiling.strips * tiling.strip_tiles * tile_words];
        words.par_chunks_mut(tiling.strip_tiles * tile_words).enumerate().for_each(|(strip, words)| {
            let sources: [_; STRIP_OUTPUTS] = std::array::from_fn(|row| self.source(strip * STRIP_OUTPUTS + row));
            let mut rows = vec![0; STRIP_OUTPUTS * padded];
            for (row, source) in rows.chunks_mut(padded).zip(sources) {
                source.inspect(|(part, output)| part.read(*output, row));
            }
            for (tile, words) in words.chunks_mut(tile_words).enumerate() {
                let (codes, tables) = words.split_at_mut(2 * bits * WARP);
                pack_codes(codes, bits, &rows[tile * TILE_INPUTS..], padded);
                // The scales of each group, and then any offsets.
                let groups = TILE_SPANS >> tiling.scale_shift;
                for (index, words) in tables.chunks_mut(HALF_STRIP).enumerate() {
                    let span = tile * TILE_SPANS + ((index % groups) << tiling.scale_shift);
                    let factor = |row: usize| sources[row].and_then(|(part, output)| part.factors(output, span));
                    let factor = |row| factor(row).map_or(0, |factors| factors[index / groups].to_bits());
                    (0..).zip(words).for_each(|(row, word)| *word = pair([factor(row), factor(row + HALF_STRIP)]));
                }
            }
        });
        words
    }
}

/// `rows` starts at the tile's first column.
fn pack_codes(words: &mut [u32], bits: usize, rows: &[u16], stride: usize) {
    let vector = if bits == 3 { 2 } else { 4 };
    for lane in 0..WARP {
        let place = |word: usize| (word / vector * WARP + lane) * vector + word % vector;
        // The two streams of a lane, each with the bits that are yet to fill a word.
        let (mut streams, mut filled, mut word) = ([0u32; 2], 0, 0);
        for index in 0..STRIP_OUTPUTS * TILE_INPUTS / WARP / 2 {
            let (row, column) =
                (lane / 4 + index % 2 * HALF_STRIP, index / 8 * SPAN_INPUTS + lane % 4 * 8 + index % 8 / 2 * 2);
            streams = [0, 1].map(|half| streams[half] | u32::from(rows[row * stride + column + half]) << filled);
            filled += bits;
            if filled >= 16 {
                words[place(word)] = pair(streams.map(|stream| stream as u16));
                (streams, filled, word) = (streams.map(|stream| stream >> 16), filled - 16, word + 1);
            }
        }
    }
}

fn pair([low, high]: [u16; 2]) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

impl From<Part> for Matrix {
    fn from(part: Part) -> Self {
        Self { parts: vec![part], interleaved: false }
    }
}
