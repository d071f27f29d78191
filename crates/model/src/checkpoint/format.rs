//! What a `quantization_config` says that tensors' names and shapes can't: the zero rule and the group size.
//!
//! Whether a layer is quantized, and to how many bits, is read from its tensors, as configs often disagree with them.

use std::path::Path;

use serde_json::{Value, json};

use super::layer::{Layer, Packed};
use super::rules::Rules;
use super::{Entry, Shards, compressed, gptq, minifloat, read_json};
use crate::{Error, Result};

const METHODS: &str = "auto-round, gptq, gptq_v2, awq (gemm), fp8 and compressed-tensors";

#[derive(Default)]
pub struct Format {
    method: Option<Method>,
    pub(super) rules: Rules,
}

#[derive(Clone, Copy)]
enum Method {
    /// `qweight`, `qzeros` and `scales`, in GPTQ's or AWQ's order.
    Gptq(Zeros),
    CompressedTensors,
    /// Nothing but FP8 and MXFP4.
    Minifloats,
}

#[derive(Clone, Copy)]
enum Zeros {
    AsStored,
    LessOne,
    /// AutoRound's model-free route, whatever packing it declares.
    LessOneIfSymmetric,
}

impl Format {
    pub fn read(folder: &Path, config: Option<&Value>) -> Result<Self> {
        let config = match config {
            Some(config) => config.clone(),
            None if let Some(config) = own_file(folder)? => config,
            None => return Ok(Self::default()),
        };
        let (method, rules) = (Method::of(&config)?, Rules::new(&config)?);
        if let (Method::Gptq(Zeros::LessOneIfSymmetric), Some(pattern)) = (method, &rules.unmatchable) {
            return Err(Error::unsupported(format!("`sym` for the layers `{pattern}`"), "patterns without lookaround"));
        }
        Ok(Self { method: Some(method), rules })
    }

    pub fn is_quantized(&self) -> bool {
        self.method.is_some()
    }

    /// Whether the layer's weights are stored packed.
    pub fn holds(&self, shards: &Shards, name: &str) -> bool {
        packed_tensor(shards, name).is_some() || minifloat::find(shards, name).is_some()
    }

    /// Takes the tensors of a layer that it [holds](Self::holds).
    pub fn claim(&self, shards: &mut Shards, name: &str, (outputs, inputs): (usize, usize)) -> Result<Packed> {
        let stored = packed_tensor(shards, name).and_then(|tensor| tensor.name.rsplit_once('.'));
        let layer =
            Layer { format: self, name, stored_name: stored.map_or(name, |name| name.0).into(), outputs, inputs };
        if let Some((codes, levels)) = minifloat::find(shards, name) {
            return minifloat::claim(shards, &layer, &codes, levels);
        }
        match self.method {
            Some(Method::Gptq(zeros)) => {
                let zeros_less_one = match zeros {
                    Zeros::AsStored => false,
                    Zeros::LessOne => true,
                    Zeros::LessOneIfSymmetric => {
                        self.rules.setting(&layer.stored_name, |rule| rule.symmetric).unwrap_or(true)
                    }
                };
                gptq::claim(shards, &layer, zeros_less_one)
            }
            Some(Method::CompressedTensors) => compressed::claim(shards, &layer),
            _ => {
                Err(Error::tensor(&layer.stored_name, "holds packed integers, which no quantization_config describes"))
            }
        }
    }
}

/// Early GPTQ and AWQ exports keep their settings only in a file of their own.
fn own_file(folder: &Path) -> Result<Option<Value>> {
    let [gptq, awq] = ["quantize_config.json", "quant_config.json"].map(|name| folder.join(name));
    if gptq.exists() {
        return read_json(&gptq).map(Some);
    }
    // Other tools use that name too.
    Ok(awq.exists().then(|| read_json::<Value>(&awq)).transpose()?.filter(|config| config.get("w_bit").is_some()))
}

/// It declares no method, and its tensors could pass for floats of the wrong type.
pub fn refuse_mlx(shards: &Shards) -> Result<()> {
    let has_scales = |layer| shards.has(&format!("{layer}.scales"));
    match shards.unclaimed().any(|tensor| tensor.name.strip_suffix(".biases").is_some_and(has_scales)) {
        true => Err(Error::unsupported("MLX's quantization", METHODS)),
        false => Ok(()),
    }
}

fn packed_tensor<'a>(shards: &'a Shards, layer: &str) -> Option<&'a Entry> {
    ["qweight", "weight_packed"].iter().find_map(|suffix| shards.get(&format!("{layer}.{suffix}")).ok())
}

impl Method {
    fn of(config: &Value) -> Result<Self> {
        // Such weights look like any others, and are right only for inputs that have been rotated too.
        let is_set = |key: &&str| ![json!(null), json!(false), json!({})].contains(&config[key]);
        if let Some(key) = ["rotation", "rotation_config", "spinquant_config"].into_iter().find(is_set) {
            return Err(Error::unsupported(format!("quantization with a `{key}`"), "weights that are not rotated"));
        }
        let text = |keys: &[&str]| keys.iter().find_map(|key| config[key].as_str()).map(str::to_lowercase);
        let packing = text(&["packing_format", "checkpoint_format", "format", "version", "backend"]);
        // Early exports name no method.
        let implied = if packing.as_deref() == Some("gemm") { "awq" } else { "gptq" };
        let method = text(&["quant_method", "method"]).unwrap_or(implied.into());
        let zeros = match (method.as_str(), packing.as_deref()) {
            ("compressed-tensors", _) => return compressed::check(config).map(|()| Self::CompressedTensors),
            ("fp8", _) => return minifloat::check_block(&config["weight_block_size"]).map(|()| Self::Minifloats),
            ("gptq", None | Some("gptq" | "auto")) => Zeros::LessOne,
            ("gptq", Some("gptq_v2")) | ("awq", None | Some("gemm")) => Zeros::AsStored,
            ("auto-round", Some("auto_round" | "auto_round:auto_gptq")) if config["model_free"] == true => {
                Zeros::LessOneIfSymmetric
            }
            ("auto-round", None | Some("auto" | "auto_round:auto_gptq" | "auto_round:gptq")) => Zeros::LessOne,
            ("auto-round", Some("auto_round" | "auto_round:gptqmodel" | "auto_round:auto_awq" | "auto_round:awq")) => {
                Zeros::AsStored
            }
            _ => {
                let packing = packing.map(|packing| format!(" with packing `{packing}`")).unwrap_or_default();
                return Err(Error::unsupported(format!("quantization `{method}`{packing}"), METHODS));
            }
        };
        match text(&["data_type"]) {
            Some(kind) if !kind.starts_with("int") => Err(Error::unsupported(format!("data_type `{kind}`"), "int")),
            _ => Ok(Self::Gptq(zeros)),
        }
    }
}
