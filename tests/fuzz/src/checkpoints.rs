//! A checkpoint's files, which must be refused, or else load and compute.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tallow_chat::{ChatFormat, FormatSource};
use tallow_kernels::{Backend, Batch, Bits, Capacity, Device, Place};
use tallow_model::{LoadOptions, read_json};

use crate::{in_repository, listing};

/// The only names that are written.
const FILES: [&str; 9] = [
    "config.json",
    "quantize_config.json",
    "quant_config.json",
    "preprocessor_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];
/// A larger checkpoint is only inspected.
const MAX_BYTES: u64 = 8 << 20;

static BACKEND: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Device::cpu().open(1).unwrap());

/// Each fixture's files by name, with a type, a shape and four bytes to repeat for each tensor.
pub fn seeds() -> Vec<Value> {
    let fixtures = in_repository("tests/fixtures");
    let folders = ["", "families", "vision", "shapes"].into_iter().flat_map(|group| listing(&fixtures.join(group)));
    let contents = |path: &Path| match read_json(path) {
        Ok(json) => Some(json),
        Err(_) => {
            let bytes = fs::read(path).ok()?;
            let tensors = SafeTensors::deserialize(&bytes).unwrap();
            Some(
                tensors
                    .iter()
                    .map(|(name, tensor)| (name, json!([tensor.dtype(), tensor.shape(), tensor.data().get(..4)])))
                    .collect::<Value>(),
            )
        }
    };
    let files = |folder: &Path| FILES.iter().filter_map(|&name| Some((name, contents(&folder.join(name))?))).collect();
    let tokenizer = json!({"tokenizer.json": contents(&fixtures.join("tokenizer/tokenizer.json"))});
    folders
        .filter(|folder| folder.join("config.json").exists())
        .map(|folder| files(&folder))
        .chain([tokenizer])
        .collect()
}

pub fn run(input: &[u8]) {
    let Ok(mut files) = serde_json::from_slice::<Map<String, Value>>(input) else { return };
    if let Some(tokenizer) = files.remove("tokenizer.json") {
        let template = Some("{{ messages[0].content }}".into());
        drop(ChatFormat::new(FormatSource { tokenizer, template, end_tokens: vec![0], ..Default::default() }));
    }
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files.iter().filter(|(name, _)| FILES.contains(&name.as_str())) {
        match contents.as_object().filter(|_| name.ends_with(".safetensors")) {
            Some(tensors) => write_tensors(&folder.path().join(name), tensors),
            None => fs::write(folder.path().join(name), contents.to_string()).unwrap(),
        }
    }
    drop(load(
        folder.path(),
        LoadOptions { quantize: input.len().is_multiple_of(8).then_some(Bits::Four), ..Default::default() },
    ));
}

/// Lays the tensors out one after another. An entry of any other form goes into the header as it is.
fn write_tensors(path: &Path, tensors: &Map<String, Value>) {
    let (mut end, mut data) = (0u64, Some(Vec::<u8>::new()));
    let entry = |(name, entry): (&String, &Value)| {
        let Ok((dtype, shape, fill)) = <(Dtype, Vec<u64>, Option<[u8; 4]>)>::deserialize(entry) else {
            return (name.clone(), entry.clone());
        };
        let bytes = shape.iter().fold(dtype.bitsize() as u64, |bits, &len| bits.wrapping_mul(len)) / 8;
        let offsets = [end, end.wrapping_add(bytes)];
        end = offsets[1];
        data.take_if(|_| end > MAX_BYTES);
        data.iter_mut()
            .for_each(|data| data.extend(&fill.unwrap_or_default().repeat(bytes as usize / 4 + 1)[..bytes as usize]));
        (name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}))
    };
    let header = tensors.iter().map(entry).collect::<Value>().to_string();
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data.unwrap_or_default()];
    fs::write(path, parts.concat()).unwrap();
}

fn load(folder: &Path, options: LoadOptions) -> tallow_model::Result<()> {
    let capacity = Capacity::of_each(2);
    if tallow_model::inspect(folder, options)?.footprint.bytes(capacity) > MAX_BYTES {
        return Ok(());
    }
    let model = tallow_model::load(folder, &**BACKEND, options)?;
    let (mut state, mut batch) = (model.new_state(&**BACKEND, capacity)?, Batch::default());
    batch.push(&[0; 5], 0, Place::fixed([0], 0), 1);
    model.forward(&batch, &mut state).expect("a model that starts can compute");
    tallow_model::load_tower(folder, &**BACKEND, options).map(drop)
}
