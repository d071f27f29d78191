//! The innermost loop of a product with integer weights: a few rows by a panel or two, held in registers.

use half::f16;

use super::activations::{BLOCK, Block};
use super::matrix::{PANELS, StripRow};
use super::simd::{Floats, LANES, Line, Simd, prefetch};

/// Twice each 4-bit float, as a byte with this zero point.
pub const E2M1_ZERO: u8 = 128;
const E2M1_BYTES: [u8; 16] = [128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116];

/// The weights of 32 outputs.
pub struct Strip<'a, const BITS: usize> {
    pub blocks: &'a [[[Line; BITS]; PANELS]],
    pub group_blocks: &'a [usize],
    pub scales: &'a [[[f16; LANES]; PANELS]],
    pub scale_unit: f32,
    /// For each group, or one entry for all.
    pub zeros: &'a [[[u8; LANES]; PANELS]],
}

impl<const BITS: usize> Strip<'_, BITS> {
    #[inline(always)]
    pub fn zeros(&self, group: usize) -> &[[u8; LANES]; PANELS] {
        &self.zeros[group.min(self.zeros.len() - 1)]
    }
}

/// Packs a lane's eight quads, a byte for each code, into its four bytes of each line.
///
/// At 3 bits each line holds two quads in its low six bits; the last two quads share the bits that are left.
pub fn pack_lane<const BITS: usize>(quads: [u32; BLOCK / 4]) -> [u32; BITS] {
    const EACH_BYTE: u32 = 0x0101_0101;
    std::array::from_fn(|line| match BITS {
        8 => quads[line],
        4 => quads[2 * line] | quads[2 * line + 1] << 4,
        _ => {
            let top = match line {
                0 | 1 => quads[6 + line] & (0b011 * EACH_BYTE),
                _ => (quads[6] >> 2 & EACH_BYTE) | (quads[7] >> 1 & (0b010 * EACH_BYTE)),
            };
            quads[2 * line] | quads[2 * line + 1] << 3 | top << 6
        }
    })
}

/// The inverse of [`pack_lane`], for one quad of every lane.
#[inline(always)]
pub fn unpack_quad<S: Simd, const BITS: usize, const E2M1: bool>(
    simd: S,
    lines: &[Line; BITS],
    quad: usize,
) -> S::Bytes {
    if BITS == 8 {
        simd.load_line(&lines[quad])
    } else if BITS == 4 || quad < 6 {
        let codes = simd.field(simd.load_line(&lines[quad / 2]), (quad % 2 * BITS) as i32, u8::MAX >> (8 - BITS));
        if E2M1 { simd.look_up(codes, E2M1_BYTES) } else { codes }
    } else {
        let low = simd.field(simd.load_line(&lines[quad - 6]), 6, 0b011);
        simd.or(low, simd.field(simd.load_line(&lines[2]), quad as i32 - 2, 0b100))
    }
}

/// Keeps memory busy at an even pace while a strip is passed over one or more times.
pub struct Prefetch {
    next: *const Line,
    lines_per_block: usize,
}

impl Prefetch {
    /// Far enough ahead to hide the latency of memory.
    const LEAD_LINES: usize = 64;

    pub fn new<const BITS: usize>(strip: &Strip<BITS>, passes: usize) -> Self {
        // A single pass fetches just ahead of itself. Several share the fetching of the next strip.
        let lead = if passes == 1 { Self::LEAD_LINES } else { strip.blocks.len() * PANELS * BITS };
        let next = strip.blocks.as_ptr().cast::<Line>().wrapping_add(lead);
        Self { next, lines_per_block: (PANELS * BITS).div_ceil(passes) }
    }
}

/// Multiplies `R` rows of `x` with `P` panels from `first_panel` on.
pub fn tile<S: Simd, const BITS: usize, const E2M1: bool, const R: usize, const P: usize>(
    simd: S,
    strip: &Strip<BITS>,
    first_panel: usize,
    x: &[Block],
    ahead: &mut Prefetch,
    out: &mut [StripRow],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            assert!(first_panel <= PANELS - P && x.len() == R * strip.blocks.len());
            let (zero, width) = (simd.splat(0.0), strip.blocks.len());
            let (mut next_line, lines_per_block) = (ahead.next, ahead.lines_per_block);
            let mut totals = [[zero; P]; R];
            let mut start = 0;
            for (group, &count) in strip.group_blocks.iter().enumerate() {
                prefetch(strip.scales.as_ptr().wrapping_add(group + 16));
                if strip.zeros.len() > 1 {
                    prefetch(strip.zeros.as_ptr().wrapping_add(group + 32));
                }
                let (mut sums, mut group_sums) = ([[zero; P]; R], [&0.0; R]);
                for (weights, index) in strip.blocks[start..start + count].iter().zip(start..) {
                    for _ in 0..lines_per_block {
                        prefetch(next_line);
                        next_line = next_line.wrapping_add(1);
                    }
                    let mut blocks = [&x[0]; R];
                    for r in 0..R {
                        // SAFETY: `index` is below `width` by the slice above, and `x` has `R` rows of that width.
                        blocks[r] = unsafe { x.get_unchecked(r * width + index) };
                        group_sums[r] = &blocks[r].group_sum;
                    }
                    add_block::<S, BITS, E2M1, R, P>(simd, &mut sums, &weights[first_panel..][..P], blocks);
                }
                start += count;
                for p in 0..P {
                    let scale = simd.load_f16(&strip.scales[group][first_panel + p]);
                    let bias = simd.splat(if BITS == 8 || E2M1 { S::BYTE_BIAS } else { 0.0 });
                    let offset = bias - simd.load_u8(&strip.zeros(group)[first_panel + p]);
                    for r in 0..R {
                        let centred = offset.mul_add(simd.splat(*group_sums[r]), sums[r][p]);
                        totals[r][p] = centred.mul_add(scale, totals[r][p]);
                    }
                }
            }
            ahead.next = next_line;
            for r in 0..R {
                for p in 0..P {
                    out[r][first_panel + p] = (totals[r][p] * simd.splat(strip.scale_unit)).to_array();
                }
            }
        },
    );
}

#[inline(always)]
fn add_block<S: Simd, const BITS: usize, const E2M1: bool, const R: usize, const P: usize>(
    simd: S,
    sums: &mut [[S::F32; P]; R],
    panels: &[[Line; BITS]],
    blocks: [&Block; R],
) {
    let (mut dots, bytes) = ([[simd.dot_zero(); P]; R], BITS == 8 || E2M1);
    // Unrolled by hand: each quad unpacks differently, and the compiler gives up on a body this long.
    macro_rules! for_quads {
        ($($quad:literal)*) => {$(
            let mut codes = [unpack_quad::<S, BITS, E2M1>(simd, &panels[0], $quad); P];
            for p in 1..P {
                codes[p] = unpack_quad::<S, BITS, E2M1>(simd, &panels[p], $quad);
            }
            for r in 0..R {
                for p in 0..P {
                    dots[r][p] = simd.dot(dots[r][p], codes[p], blocks[r].quads[$quad], bytes);
                }
            }
        )*};
    }
    for_quads!(0 1 2 3 4 5 6 7);
    for r in 0..R {
        for p in 0..P {
            sums[r][p] = simd.dot_total(dots[r][p], bytes).mul_add(simd.splat(blocks[r].scale), sums[r][p]);
        }
    }
}
