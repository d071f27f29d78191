//! FP8 weights with a scale for each block, and MXFP4 weights with a power of two for each 32 inputs.
//!
//! These are known by their tensors' types, as checkpoints of any `quant_method` mix them in.

use safetensors::Dtype;
use serde_json::Value;
use tallow_kernels::{Grouped, Levels};

use super::layer::{Layer, Packed};
use super::{Entry, Shards};
use crate::{Error, Result};

const SCALE_TYPES: &[Dtype] = &[Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F8_E8M0, Dtype::U8];
const SCALE_SUFFIXES: [&str; 3] = ["weight_scale_inv", "scale", "weight_scale"];
const MX_GROUP: usize = 32;

/// Blocks' sizes are worked out from the number of scales, which takes them to be powers of two.
pub fn check_block(sizes: &Value) -> Result<()> {
    if sizes.as_array().into_iter().flatten().all(|size| size.as_u64().is_some_and(u64::is_power_of_two)) {
        return Ok(());
    }
    Err(Error::unsupported(format!("FP8 in blocks of {sizes}"), "powers of two"))
}

/// The name of the layer's codes and what they stand for, if it is stored in one of these formats.
pub fn find(shards: &Shards, layer: &str) -> Option<(String, Levels)> {
    ["weight", "weight_packed"].into_iter().map(|suffix| format!("{layer}.{suffix}")).find_map(|name| {
        match shards.get(&name).ok()?.dtype {
            Dtype::F8_E4M3 => Some((name, Levels::E4m3)),
            Dtype::I8 | Dtype::U8 | Dtype::F4 => Some((name, Levels::E2m1)),
            _ => None,
        }
    })
}

pub fn claim(shards: &mut Shards, layer: &Layer, codes: &str, levels: Levels) -> Result<Packed> {
    let (&Layer { outputs, inputs, .. }, dtype) = (layer, shards.get(codes)?.dtype);
    let columns = move |inputs: usize| (inputs * levels.bits().count()).div_ceil(dtype.bitsize());
    let codes = shards.claim(codes, &[dtype], &[outputs, columns(inputs)])?;

    let suffix = SCALE_SUFFIXES.into_iter().find(|suffix| shards.has(&layer.tensor(suffix)));
    let name = layer.tensor(suffix.unwrap_or(SCALE_SUFFIXES[0]));
    let shape = shards.get(&name)?.shape.clone();
    let scales = shards.claim(&name, SCALE_TYPES, &shape)?;
    let block = match (levels, &shape[..]) {
        (Levels::E2m1, _) => (shape == [outputs, inputs.div_ceil(MX_GROUP)]).then_some((1, MX_GROUP)),
        (_, [] | [1]) => Some((outputs, inputs)),
        (_, &[down, across]) => block_size(outputs, down).zip(block_size(inputs, across)),
        _ => None,
    };
    let problem = || scales.error(format!("has shape {shape:?}, which is no grid of blocks over {outputs} x {inputs}"));
    let (block_outputs, block_inputs) = block.ok_or_else(problem)?;
    // Activations are scaled here in tallow's own way.
    shards.discard(&layer.tensor("input_scale"));

    let groups = inputs.div_ceil(block_inputs);
    Ok(Packed::new(levels, groups, move |window| {
        let codes = codes.part(window.outputs.clone(), columns(window.inputs.start)..columns(window.inputs.end));
        let by_block = read_scales(&scales)?;
        let own_scales = |output: usize| &by_block[output / block_outputs * groups..][..groups];
        Ok(window.describe(Grouped {
            levels,
            outputs,
            group_of_input: Grouped::consecutive(inputs, block_inputs),
            codes: read_codes(&codes, levels, window.outputs.len(), window.inputs.len())?,
            scales: (0..outputs).flat_map(own_scales).copied().collect(),
            zeros: vec![0; outputs * groups],
        }))
    }))
}

/// The power of two that cuts `len` into `blocks` blocks, of which the last may be short.
fn block_size(len: usize, blocks: usize) -> Option<usize> {
    Some(len.div_ceil(blocks.max(1)).next_power_of_two()).filter(|&size| len.div_ceil(size) == blocks)
}

fn read_scales(scales: &Entry) -> Result<Vec<f32>> {
    if scales.dtype.bitsize() > 8 {
        return scales.f32s();
    }
    let power = |exponent: u8| (exponent < u8::MAX).then(|| (f32::from(exponent) - 127.0).exp2());
    scales.read()?.into_iter().map(power).collect::<Option<_>>().ok_or_else(|| scales.not_finite())
}

/// Pads each output's codes to whole words.
fn read_codes(codes: &Entry, levels: Levels, outputs: usize, inputs: usize) -> Result<Vec<u32>> {
    let (bytes, words) = (codes.read::<u8>()?, levels.bits().words(inputs));
    if levels == Levels::E4m3 && bytes.iter().fold(false, |found, code| found | (code & 0x7f == 0x7f)) {
        return Err(codes.not_finite());
    }
    let mut streams = vec![0u32; outputs * words];
    for (stream, row) in streams.chunks_mut(words).zip(bytes.chunks((bytes.len() / outputs).max(1))) {
        bytemuck::cast_slice_mut(stream)[..row.len()].copy_from_slice(row);
    }
    Ok(streams)
}
