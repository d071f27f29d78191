//! The `qweight`, `qzeros` and `scales` tensors that GPTQ, AWQ and AutoRound write.

use rayon::prelude::*;
use tallow_kernels::{Bits, Grouped, Levels};

use super::entry::{FLOATS, WORDS};
use super::layer::{Layer, Packed};
use super::{Shards, transpose};
use crate::Result;

/// The nibble that holds each of a word's eight outputs in AWQ's packing.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub fn claim(shards: &mut Shards, layer: &Layer, zeros_less_one: bool) -> Result<Packed> {
    let (qweight, qzeros, &Layer { outputs, inputs, .. }) = (layer.tensor("qweight"), layer.tensor("qzeros"), layer);
    let ((rows, columns), (groups, zero_words)) = (shards.dims2(&qweight)?, shards.dims2(&qzeros)?);
    let covers_inputs = |stored: usize| stored == inputs || layer.is_padded_to(stored);
    // GPTQ packs the codes of each output into words, and AWQ those of each input.
    let is_awq = columns * 8 == outputs && covers_inputs(rows);
    let bits = layer.bits(shards.get(&qweight)?, |bits| {
        let is_gptq = columns == outputs && (rows == bits.words(inputs) || covers_inputs(rows * 32 / bits.count()));
        groups > 0 && zero_words == bits.words(outputs) && (is_gptq || is_awq && bits == Bits::Four)
    })?;

    let scales = shards.claim(&layer.tensor("scales"), FLOATS, &[groups, outputs])?;
    let grouping = layer.grouping(shards, "g_idx", groups)?;
    let (qweight, qzeros) =
        (shards.claim(&qweight, WORDS, &[rows, columns])?, shards.claim(&qzeros, WORDS, &[groups, zero_words])?);

    let levels = Levels::Integers(bits);
    Ok(Packed::new(levels, groups, move |window| {
        let (scales, group_of_input) = (transpose(&scales.f32s()?, outputs), grouping.group_of_input(inputs)?);
        let mut zeros = vec![0; groups * outputs];
        for (stream, zeros) in qzeros.read::<u32>()?.chunks_mut(zero_words).zip(zeros.chunks_mut(outputs)) {
            if is_awq {
                (0..).zip(zeros).for_each(|(output, zero)| *zero = awq_code(stream[output / 8], output) as u8);
            } else if zeros_less_one {
                unpack_zeros_less_one(bits, stream, zeros);
            } else {
                bits.unpack(stream, zeros);
            }
        }
        let own = window.outputs.clone();
        let codes = if is_awq {
            let packed = qweight.part(window.inputs.clone(), own.start / 8..own.end / 8).read()?;
            repack_awq(&transpose(&packed, own.len() / 8), window.inputs.len())
        } else {
            transpose(&qweight.part(window.words(bits), own.clone()).read()?, own.len())
        };
        let zeros = transpose(&zeros, outputs);
        Ok(window.describe(Grouped { levels, outputs, group_of_input, codes, scales, zeros }))
    }))
}

/// GPTQ's first format stores each zero point less one.
fn unpack_zeros_less_one(bits: Bits, stream: &mut [u32], zeros: &mut [u8]) {
    if bits == Bits::Three {
        bits.unpack(stream, zeros);
        zeros.iter_mut().for_each(|zero| *zero = (*zero + 1) & bits.max_code());
    } else {
        // GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        let ones = u32::MAX / u32::from(bits.max_code());
        stream.iter_mut().for_each(|word| *word = word.wrapping_add(ones));
        bits.unpack(stream, zeros);
    }
}

fn awq_code(word: u32, output: usize) -> u32 {
    word >> (4 * AWQ_NIBBLES[output % 8]) & 0xf
}

/// From a word for each eight outputs and each input, to a stream for each output.
fn repack_awq(packed: &[u32], inputs: usize) -> Vec<u32> {
    let words = Bits::Four.words(inputs);
    let mut codes = vec![0; packed.len() / inputs * 8 * words];
    codes.par_chunks_mut(words).enumerate().for_each(|(output, stream)| {
        for (word, eight) in stream.iter_mut().zip(packed[output / 8 * inputs..][..inputs].chunks(8)) {
            *word = eight.iter().rfold(0, |word, &source| word << 4 | awq_code(source, output));
        }
    });
    codes
}
