//! Every fixture against the logits that transformers computed from it, and broken checkpoints against their errors.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Tensor;
use candle_core::safetensors::{load, save};
use serde_json::{Value, json};
use tallow_kernels::{Batch, Bits, Capacity, Device, Levels, Place};
use tallow_model::{Form, LoadOptions, State};
use tempfile::TempDir;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// The mean KL divergence from transformers, over a prompt computed in two chunks and then token by token.
fn divergence(folder: &Path, device: Device, quantize: Option<Bits>) -> f32 {
    let expected = load(folder.join("expected.safetensors"), &candle_core::Device::Cpu).unwrap();
    let tokens: Vec<u32> = expected["tokens"].to_vec1::<i64>().unwrap().iter().map(|&id| id as u32).collect();
    let backend = device.open(2).unwrap();
    let options = LoadOptions { quantize, float_vocabulary: matches!(device, Device::Reference), ..Default::default() };
    let model = tallow_model::load(folder, backend.as_ref(), options)
        .unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut state = State::new(backend.as_ref(), &model.layer_states(), Capacity::of_each(8)).unwrap();
    let ends: Vec<_> = [0, 21].into_iter().chain(37..=tokens.len()).collect();
    let step = |range: &[usize]| {
        let mut batch = Batch::default();
        batch.push(&tokens[range[0]..range[1]], range[0], Place::fixed([5, 0, 3], 0), range[1] - range[0]);
        model.forward(&batch, &mut state).unwrap().to_tensor().unwrap()
    };
    let logits = Tensor::cat(&ends.windows(2).map(step).collect::<Vec<_>>(), 0).unwrap();
    let [ours, theirs] = [&logits, &expected["logits"]].map(|x| candle_nn::ops::log_softmax(x, 1).unwrap());
    let terms = (theirs.exp().unwrap() * (&theirs - ours).unwrap()).unwrap();
    terms.sum(1).unwrap().mean(0).unwrap().to_scalar().unwrap()
}

#[test]
fn every_format_matches_transformers_on_every_device() {
    let folders = fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|folder| folder.join("expected.safetensors").exists()).collect();
    assert!(folders.len() >= 24);
    for folder in folders {
        let config: Value = tallow_model::read_json(&folder.join("config.json")).unwrap();
        for device in Device::available() {
            // With float activations only the f16 cache differs. These random models magnify int8 rounding.
            let floats = config["quantization_config"].is_null() || matches!(device, Device::Reference);
            // So does a GPU's bf16, which can also tip a router.
            let is_gpu = !matches!(device, Device::Cpu(_) | Device::Reference);
            let limit = if floats && !is_gpu { 2e-5 } else { 2e-2 };
            let kl = divergence(&folder, device, None);
            assert!(kl < limit, "{} on {device}: KL {kl}", folder.display());
        }
    }
}

#[test]
fn quantizing_at_load_costs_more_with_fewer_bits() {
    for name in ["llama-bf16", "granite-moe"] {
        let [w3, w4, w8] = Bits::ALL.map(|bits| divergence(&fixtures().join(name), Device::cpu(), Some(bits)));
        assert!(1e-6 < w8 && w8 < 2e-2 && w8 < w4 && w4 < 0.3 && w4 < w3, "{name}: {w8}, {w4}, {w3}");
    }
}

struct Copy(TempDir);

impl Copy {
    fn of(name: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(fixtures().join(name)).unwrap().flatten() {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    fn edit_bytes(self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.0.path().join(file)).unwrap();
        edit(&mut bytes);
        fs::write(self.0.path().join(file), bytes).unwrap();
        self
    }

    fn edit_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.edit_bytes(file, |bytes| {
            let mut json = serde_json::from_slice(bytes).unwrap();
            edit(&mut json);
            *bytes = json.to_string().into();
        })
    }

    fn configure(self, pointer: &str, value: Value) -> Self {
        self.edit_json("config.json", |config| *config.pointer_mut(pointer).unwrap() = value)
    }

    fn quantized_with(self, settings: Value) -> Self {
        let settings = settings.as_object().unwrap().clone();
        self.edit_json("config.json", |config| config["quantization_config"].as_object_mut().unwrap().extend(settings))
    }

    #[track_caller]
    fn still_matches(self) {
        assert!(divergence(self.0.path(), Device::Reference, None) < 2e-5);
    }

    fn replace_tensor(self, name: &str, edit: impl FnOnce(Tensor) -> Option<Tensor>) -> Self {
        let path = self.0.path().join("model.safetensors");
        let mut tensors = load(&path, &candle_core::Device::Cpu).unwrap();
        let edited = edit(tensors.remove(name).unwrap());
        tensors.extend(edited.map(|tensor| (name.to_owned(), tensor)));
        save(&tensors, path).unwrap();
        self
    }

    #[track_caller]
    fn fails_with(self, words: &[&str]) {
        let backend = Device::cpu().open(1).unwrap();
        let error =
            tallow_model::load(self.0.path(), backend.as_ref(), LoadOptions::default()).err().unwrap().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "`{error}` lacks one of {words:?}");
    }
}

#[test]
fn a_config_saved_by_a_windows_editor_loads() {
    let copy = Copy::of("llama-f32").edit_bytes("config.json", |bytes| {
        *bytes = format!("\u{feff}{}", String::from_utf8_lossy(bytes).replace('\n', "\r\n")).into();
    });
    assert!(divergence(copy.0.path(), Device::cpu(), None) < 1e-5);
}

#[test]
fn damaged_files_are_named() {
    let file = "model.safetensors";
    for keep in [0, 5, 100, 50_000] {
        Copy::of("autoround-w4").edit_bytes(file, |bytes| bytes.truncate(keep)).fails_with(&[file, "truncated"]);
    }
    Copy::of("awq").edit_bytes(file, |bytes| *bytes = b"version https://git-lfs".into()).fails_with(&[file, "LFS"]);
    Copy::of("awq").edit_bytes("config.json", |bytes| bytes.truncate(30)).fails_with(&["config.json", "EOF"]);
    Copy::of("awq").edit_bytes("config.json", |bytes| bytes.push(b'}')).fails_with(&["config.json", "trailing"]);
    let (sharded, shard) = (Copy::of("llama-f16"), "model-00002-of-00003.safetensors");
    fs::remove_file(sharded.0.path().join(shard)).unwrap();
    sharded.fails_with(&[shard]);
}

#[test]
fn mismatched_tensors_are_named() {
    let (scales, index) = ("model.layers.1.mlp.up_proj.scales", "model.layers.0.mlp.down_proj.g_idx");
    Copy::of("gptq-v1").replace_tensor(scales, |_| None).fails_with(&[scales, "missing"]);
    Copy::of("gptq-v1").replace_tensor(scales, |old| (old / 0.0).ok()).fails_with(&[scales, "infinity"]);
    let far_groups = |old: Tensor| Tensor::from_vec(vec![9i32; old.elem_count()], old.shape(), old.device()).ok();
    Copy::of("gptq-v1").replace_tensor(index, far_groups).fails_with(&[index, "group 9"]);
    Copy::of("gptq-v1").configure("/intermediate_size", json!(128)).fails_with(&["gate_proj.qweight", "shape"]);
    Copy::of("llama-f32").configure("/vocab_size", json!(300)).fails_with(&["embed_tokens", "[300, "]);
    Copy::of("llama-f32").configure("/num_hidden_layers", json!(1)).fails_with(&["model.layers.1.", "no place"]);
    Copy::of("llama-f32").configure("/num_hidden_layers", json!(3)).fails_with(&["model.layers.2.", "missing"]);
    Copy::of("awq").configure("/quantization_config/group_size", json!(8)).fails_with(&["q_proj", "group_size"]);
    Copy::of("awq").configure("/quantization_config", Value::Null).fails_with(&["q_proj", "quantization_config"]);
}

#[test]
fn a_head_of_its_own_is_used_whatever_the_config_says() {
    let copy = Copy::of("llama-f32").configure("/tie_word_embeddings", json!(true));
    assert!(divergence(copy.0.path(), Device::cpu(), None) < 1e-5);
}

#[test]
fn an_absent_window_is_the_default_and_a_null_one_is_none() {
    let window = |copy: Copy| tallow_model::inspect(copy.0.path(), LoadOptions::default()).unwrap().footprint.window;
    let absent = Copy::of("families/mistral").edit_bytes("config.json", |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace("sliding_window", "unknown").into();
    });
    assert_eq!(window(absent), Some(4096));
    assert_eq!(window(Copy::of("families/mistral").configure("/sliding_window", Value::Null)), None);
}

#[test]
fn scaling_that_is_added_to_a_config_keeps_its_theta() {
    let [plain, scaled] = ["{", r#"{"rope_scaling": {"rope_type": "linear", "factor": 1.0},"#].map(|start| {
        let copy = Copy::of("llama-f32").configure("/rope_parameters/rope_theta", json!(50));
        let copy = copy.edit_bytes("config.json", |bytes| drop(bytes.splice(..1, start.bytes())));
        divergence(copy.0.path(), Device::cpu(), None)
    });
    assert!(plain > 1e-4 && plain == scaled, "{plain}, {scaled}");
}

#[test]
fn tensors_that_the_config_calls_for_are_not_assumed() {
    let (index, zeros) = ("model.layers.0.mlp.down_proj.g_idx", "model.layers.0.mlp.down_proj.weight_zero_point");
    Copy::of("gptq-act-order").replace_tensor(index, |_| None).fails_with(&[index, "missing"]);
    Copy::of("compressed-w4-asym").replace_tensor(zeros, |_| None).fails_with(&[zeros, "missing"]);
}

#[test]
fn only_transforms_that_are_folded_into_the_weights_are_accepted() {
    let with_transform = |location| {
        let transforms = json!({"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": location}]}}});
        Copy::of("compressed-w4").configure("/quantization_config/transform_config", transforms)
    };
    with_transform("weight_output").still_matches();
    with_transform("input").fails_with(&["transform", "input"]);
}

#[test]
fn unsupported_settings_are_named() {
    Copy::of("awq").configure("/model_type", json!("mamba")).fails_with(&["`mamba`", "llama"]);
    Copy::of("awq").configure("/hidden_size", json!(0)).fails_with(&["config.json", "hidden_size"]);
    Copy::of("awq").configure("/rms_norm_eps", json!(-1)).fails_with(&["rms_norm_eps"]);
    Copy::of("awq").configure("/num_key_value_heads", json!(3)).fails_with(&["num_key_value_heads"]);
    Copy::of("awq").configure("/rope_parameters/rope_type", json!("longrope")).fails_with(&["`longrope`"]);
    Copy::of("awq").configure("/quantization_config/version", json!("gemv")).fails_with(&["`gemv`"]);
    Copy::of("awq").configure("/quantization_config/quant_method", json!("bitsandbytes")).fails_with(&["bitsandbytes"]);
    Copy::of("autoround-w4").configure("/quantization_config/data_type", json!("mx_fp")).fails_with(&["`mx_fp`"]);
    Copy::of("granite-moe").configure("/num_experts_per_tok", json!(6)).fails_with(&["num_experts_per_tok"]);
}

#[test]
fn weights_that_need_rotated_inputs_are_refused() {
    Copy::of("gptq-v1").quantized_with(json!({"rotation": "hadamard"})).fails_with(&["`rotation`"]);
    for key in ["rotation_config", "spinquant_config"] {
        Copy::of("autoround-w4").quantized_with(json!({key: {"block_size": 32}})).fails_with(&[key]);
    }
    Copy::of("gptq-v1").quantized_with(json!({"rotation": null})).still_matches();
}

#[test]
fn settings_are_read_as_their_tools_spell_them() {
    let early = Copy::of("awq").configure("/quantization_config", Value::Null);
    let settings = json!({"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"});
    fs::write(early.0.path().join("quant_config.json"), settings.to_string()).unwrap();
    early.still_matches();
    Copy::of("gptq-v1").configure("/quantization_config", Value::Null).still_matches();
    Copy::of("autoround-w4").quantized_with(json!({"packing_format": "auto"})).still_matches();
    for by_group in [json!("group"), json!("dynamic"), json!(true)] {
        let reorder = |config: &mut Value| {
            config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = by_group
        };
        Copy::of("compressed-w4").edit_json("config.json", reorder).fails_with(&["weight_g_idx", "missing"]);
    }

    let stray = Copy::of("llama-f32");
    fs::write(stray.0.path().join("quant_config.json"), "{}").unwrap();
    assert!(divergence(stray.0.path(), Device::cpu(), None) < 1e-5);
    let as_mlx = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(7).position(|name| name == b".qzeros").unwrap();
        bytes[at..at + 7].copy_from_slice(b".biases");
    };
    Copy::of("awq").edit_bytes("model.safetensors", as_mlx).fails_with(&["MLX"]);
}

#[test]
fn a_pattern_that_cannot_be_matched_is_not_guessed_at() {
    let with = |settings| json!({"model_free": true, "extra_config": {"(?!lm_head).*": settings}});
    Copy::of("autoround-w4").quantized_with(with(json!({"sym": false}))).fails_with(&["(?!lm_head)"]);
    Copy::of("autoround-w4").quantized_with(with(json!({"bits": 4}))).still_matches();
    let huge = json!({"dynamic": {r"(\w{1000}){1000}": {"sym": true}}});
    Copy::of("gptq-v1").quantized_with(huge).fails_with(&["large patterns"]);
}

#[test]
fn an_index_stays_in_its_folder_and_gives_way_to_a_single_file() {
    let index = "model.safetensors.index.json";
    let elsewhere = fixtures().canonicalize().unwrap().join("llama-f32/model.safetensors");
    for file in [json!("../model.safetensors"), json!(elsewhere)] {
        Copy::of("llama-f16").edit_json(index, |index| index["weight_map"]["a"] = file).fails_with(&[index, "outside"]);
    }
    let stale = Copy::of("llama-f32");
    fs::copy(fixtures().join("llama-f16").join(index), stale.0.path().join(index)).unwrap();
    stale.still_matches();
    let (named, shard) = (Copy::of("llama-f16"), "model-00001-of-00003.safetensors");
    fs::rename(named.0.path().join(shard), named.0.path().join("model.safetensors")).unwrap();
    let rename =
        |bytes: &mut Vec<u8>| *bytes = String::from_utf8_lossy(bytes).replace(shard, "model.safetensors").into();
    named.edit_bytes(index, rename).still_matches();
}

#[test]
fn groups_of_16_are_counted_with_their_padding() {
    let bytes = |groups| Form::Grouped { levels: Levels::Integers(Bits::Four), groups }.bytes(1, 4096);
    assert_eq!(bytes(4096 / 16), 2 * bytes(4096 / 32));
}
