//! Each family against the logits of its reference implementation, and its published configuration against its size.

mod shapes;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use candle_core::Device::Cpu;
use candle_core::Tensor;
use candle_core::safetensors::{load, save};
use tallow_kernels::{Backend, Batch, Capacity, Device, Isa, PAGE_TOKENS, Place, Reference};
use tallow_model::{LoadOptions, Model, State};

/// Logits have a spread of about 2.
const EXACT: f32 = 2e-4;

fn fixtures(kind: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(kind)
}

fn families() -> Vec<PathBuf> {
    let mut folders: Vec<_> = fs::read_dir(fixtures("families")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 28);
    folders.sort();
    folders
}

struct Trial {
    model: Box<dyn Model>,
    state: State,
    tokens: Vec<u32>,
    expected: Tensor,
}

impl Trial {
    fn new(folder: &Path, backend: &dyn Backend) -> Self {
        let expected = load(folder.join("expected.safetensors"), &Cpu).unwrap();
        let tokens = expected["tokens"].to_vec1::<i64>().unwrap().iter().map(|&id| id as u32).collect();
        let model = tallow_model::load(folder, backend, LoadOptions { float_vocabulary: true, ..Default::default() })
            .unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        let state = State::new(backend, &model.layer_states(), Capacity::of_each(64)).unwrap();
        Self { model, state, tokens, expected: expected["logits"].clone() }
    }

    /// Each row's largest error. With `company`, another sequence's tokens come first in the batch.
    fn errors(&mut self, positions: Range<usize>, place: Place, company: bool) -> Vec<f32> {
        let (mut batch, rows) = (Batch::default(), positions.len());
        if company {
            batch.push(&self.tokens[100..119], 0, Place::fixed(60..62, 9), 0);
        }
        batch.push(&self.tokens[positions.clone()], positions.start, place, rows);
        let (logits, expected) =
            (self.model.forward(&batch, &mut self.state), self.expected.narrow(0, positions.start, rows));
        let differences =
            logits.unwrap().to_tensor().unwrap().narrow(1, 0, self.expected.dims()[1]).unwrap() - expected.unwrap();
        differences.and_then(|differences| differences.abs()?.max(1)?.to_vec1()).unwrap()
    }

    fn whole(&mut self) -> Vec<f32> {
        self.errors(0..self.tokens.len(), Place::fixed(0..20, 0), false)
    }

    /// The chunks cut across pages, windows and pooled runs. A second sequence then starts from the first's snapshot.
    fn in_pieces(&mut self) -> Vec<f32> {
        const FORK: usize = 9 * PAGE_TOKENS;
        let mut errors = Vec::new();
        for chunk in [0, 1, 3, 22, 23, 24, 67, 127, 128, 129, FORK, 255, 258, 319, 320].windows(2) {
            let [slot_before, slot_after] = [chunk[0], chunk[1]].map(|position| if position > FORK { 2 } else { 1 });
            errors.extend(self.errors(
                chunk[0]..chunk[1],
                Place { slot_before, slot_after, ..Place::fixed(20..40, 0) },
                true,
            ));
        }
        let resumed = Place { slot_before: 1, ..Place::fixed((20..29).chain(40..51), 3) };
        [errors, self.errors(FORK..320, resumed, false)].concat()
    }
}

fn quantile(mut errors: Vec<f32>, share: f32) -> f32 {
    errors.sort_by(f32::total_cmp);
    errors[((errors.len() - 1) as f32 * share) as usize]
}

#[test]
fn logits_match_whole_chunked_batched_and_resumed() {
    for folder in families() {
        let mut trial = Trial::new(&folder, &Reference::exact(Cpu));
        let worst = quantile([trial.whole(), trial.in_pieces()].concat(), 1.0);
        assert!(worst < EXACT, "{}: {worst}", folder.display());
    }
}

/// Rounding tips near ties in these random routers, so a few rows go their own way.
#[test]
fn the_tuned_kernels_stay_close() {
    for (folder, isa) in families().iter().flat_map(|folder| Isa::available().map(move |isa| (folder, isa))) {
        let mut trial = Trial::new(folder, isa.backend(2).unwrap().as_ref());
        let (whole, pieces) = (trial.whole(), trial.in_pieces());
        assert!(whole == pieces[..320] && whole[144..] == pieces[320..], "{}: chunks matter", folder.display());
        let rounds_activations =
            fs::read_to_string(folder.join("config.json")).unwrap().contains("quantization_config");
        let (error, limit) = (quantile(whole, 0.5), if rounds_activations { 0.3 } else { 0.02 });
        assert!(error < limit, "{} on {}: {error}", folder.display(), isa.name());
    }
}

#[cfg(feature = "emulator")]
#[test]
fn the_gpu_kernels_stay_close() {
    let is_packed =
        |folder: &PathBuf| ["w3", "w4", "fp4", "fp8"].iter().any(|end| folder.to_string_lossy().ends_with(end));
    for (folder, backwards) in families().into_iter().filter(is_packed).zip([false, true].into_iter().cycle()) {
        for device in tallow_kernels::Chip::ALL.map(|chip| Device::Emulated { chip, backwards }) {
            let errors = Trial::new(&folder, device.open(1).unwrap().as_ref()).in_pieces();
            let [usual, rare] = [0.5, 0.9].map(|share| quantile(errors.clone(), share));
            assert!(usual < 0.1 && rare < 0.5, "{} on {device}: {usual}, {rare}", folder.display());
        }
    }
}

#[cfg(feature = "emulator")]
#[test]
fn a_dense_layer_decodes_in_eight_launches_and_a_bucket_shares_a_graph() {
    let backend = Device::Emulated { chip: tallow_kernels::Chip::Ampere, backwards: false }.open(1).unwrap();
    let (folder, gpu) = (shapes::checkpoint(&fixtures("shapes").join("llama-small")), backend.accelerator().unwrap());
    let model = tallow_model::Checkpoint::invent(folder.path(), backend.as_ref(), LoadOptions::default())
        .unwrap()
        .load()
        .unwrap();
    let mut state = State::new(backend.as_ref(), &model.layer_states(), Capacity::of_each(16)).unwrap();
    let steps = [8, 8, 7, 6, 5].into_iter().flat_map(|sequences| [sequences; 4]);
    for (position, sequences) in steps.enumerate() {
        let mut batch = Batch::default();
        for sequence in 0..sequences {
            batch.push(&[sequence], position, Place::fixed((2 * sequence..).take(position / PAGE_TOKENS + 1), 0), 1);
        }
        model.forward(&batch, &mut state).unwrap().to_tensor().unwrap();
        // Three layers, and then the embedding, the last norm and the head.
        let activity = gpu.take_activity();
        assert_eq!((activity.launches, activity.replays), (3 * 8 + 3, usize::from(position > 0)));
    }
}

/// So no operation could be left out unnoticed.
#[test]
fn every_tensor_of_a_fixture_matters() {
    let backend = Device::cpu().open(1).unwrap();
    for family in ["laguna", "deepseek-v4", "inkling", "kimi-k3", "qwen3.5-moe"] {
        let (source, copy) = (fixtures("families").join(family), tempfile::tempdir().unwrap());
        for file in ["config.json", "expected.safetensors"] {
            fs::copy(source.join(file), copy.path().join(file)).unwrap();
        }
        let tensors = load(source.join("model.safetensors"), &Cpu).unwrap();
        let original = Trial::new(&source, backend.as_ref()).whole();
        // The first of the attention residuals has only the embedding to choose from.
        let is_ignored =
            |name: &str| ["visual", "audio", "layers.0.self_attention_res"].iter().any(|part| name.contains(part));
        let is_later_expert = |name: &str| (1..5).any(|index| name.contains(&format!("experts.{index}.")));
        for (name, tensor) in tensors.iter().filter(|(name, _)| !is_ignored(name) && !is_later_expert(name)) {
            let mut edited = tensors.clone();
            edited.insert(name.clone(), tensor.zeros_like().unwrap());
            save(&edited, copy.path().join("model.safetensors")).unwrap();
            let errors = Trial::new(copy.path(), backend.as_ref()).whole();
            let change =
                quantile(errors.iter().zip(&original).map(|(error, original)| error - original).collect(), 1.0);
            assert!(change > 50.0 * EXACT, "{family}: {name} moves the logits by only {change}");
        }
    }
}

/// The sizes are arithmetic on the published dimensions: packed weights in GB, and 16-bit cache in bytes a token.
#[test]
fn the_published_configurations_load_from_their_headers() {
    let sizes = [
        ("laguna", 60..67, 49_152),
        ("deepseek-v4", 145..159, 8000),
        ("inkling", 490..521, 45_056),
        ("kimi-k3", 1080..1185, 27_648),
    ];
    for (family, gigabytes, token_bytes) in sizes {
        let folder = shapes::checkpoint(&fixtures("shapes").join(family));
        let outline = tallow_model::inspect(folder.path(), LoadOptions::default()).unwrap();
        assert!(gigabytes.contains(&(outline.weight_bytes / 1_000_000_000)), "{family}: {}", outline.weight_bytes);
        assert_eq!(
            (outline.footprint.page_bytes / PAGE_TOKENS, outline.context_length),
            (token_bytes, 1 << 20),
            "{family}"
        );
    }
}
