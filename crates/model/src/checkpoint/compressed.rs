//! compressed-tensors' `pack-quantized` format.

use serde_json::Value;
use tallow_kernels::{Grouped, Levels};

use super::entry::{FLOATS, WORDS};
use super::layer::{Layer, Packed};
use super::{Shards, minifloat, transpose};
use crate::{Error, Result};

/// Refuses the schemes whose tensors would look right and mean something else.
pub fn check(config: &Value) -> Result<()> {
    let refuse =
        |what: String| Err(Error::unsupported(what, "pack-quantized integers with float activations, FP8 and MXFP4"));
    let transforms =
        config["transform_config"]["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut places =
        transforms.flat_map(|group| group["apply"].as_array().into_iter().flatten()).map(|step| &step["location"]);
    // Transforms of weights have been folded into them.
    if let Some(place) = places.find(|&place| place != "weight_input" && place != "weight_output") {
        return refuse(format!("compressed-tensors with a transform at {place}"));
    }
    for (name, group) in config["config_groups"].as_object().into_iter().flatten() {
        let format = group["format"].as_str().or(config["format"].as_str()).unwrap_or("dense");
        let weights = &group["weights"];
        let is_plain =
            weights["type"] != "float" && weights["strategy"] != "block" && group["input_activations"].is_null();
        match format {
            "pack-quantized" if is_plain => {}
            "pack-quantized" => return refuse(format!("the compressed-tensors scheme of `{name}`")),
            // These may ask for activations in a small float type, which only saves time on other hardware.
            "float-quantized" | "mxfp4-pack-quantized" => minifloat::check_block(&weights["block_structure"])?,
            _ => return refuse(format!("compressed-tensors format `{format}`")),
        }
    }
    Ok(())
}

pub fn claim(shards: &mut Shards, layer: &Layer) -> Result<Packed> {
    let &Layer { outputs, inputs, .. } = layer;
    let [packed, scale, zero_point] = ["weight_packed", "weight_scale", "weight_zero_point"].map(|s| layer.tensor(s));
    let (shape, (_, groups)) = (shards.dims2(&packed)?, shards.dims2(&scale)?);
    let bits = layer.bits(shards.get(&packed)?, |bits| shape == (outputs, bits.words(inputs)))?;
    let (grouping, levels) = (layer.grouping(shards, "weight_g_idx", groups)?, Levels::Integers(bits));
    shards.discard(&layer.tensor("weight_shape"));
    let zero_words = bits.words(outputs);
    let is_asymmetric = layer.format.rules.setting(&layer.stored_name, |rule| rule.symmetric) == Some(false);
    let zero_point = (is_asymmetric || shards.has(&zero_point))
        .then(|| shards.claim(&zero_point, WORDS, &[zero_words, groups]))
        .transpose()?;
    let (packed, scale) =
        (shards.claim(&packed, WORDS, &[outputs, shape.1])?, shards.claim(&scale, FLOATS, &[outputs, groups])?);

    Ok(Packed::new(levels, groups, move |window| {
        let group_of_input = grouping.group_of_input(inputs)?;
        // Codes and zero points are signed, and stored with half their range added.
        let mut zeros = vec![1 << (bits.count() - 1); groups * outputs];
        if let Some(zero_point) = &zero_point {
            let streams = transpose(&zero_point.read::<u32>()?, groups);
            streams
                .chunks(zero_words)
                .zip(zeros.chunks_mut(outputs))
                .for_each(|(stream, zeros)| bits.unpack(stream, zeros));
        }
        let codes = packed.part(window.outputs.clone(), window.words(bits)).read()?;
        let (scales, zeros) = (scale.f32s()?, transpose(&zeros, outputs));
        Ok(window.describe(Grouped { levels, outputs, group_of_input, codes, scales, zeros }))
    }))
}
