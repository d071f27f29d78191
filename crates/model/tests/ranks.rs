//! Models that are split across ranks, or between a GPU and the host, against their references' logits.

mod shapes;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::Device::Cpu;
use candle_core::Tensor;
use tallow_kernels::{Backend, Batch, Bits, Capacity, Device, Place, Ranks, Reference};
use tallow_model::{LoadOptions, Model, Placement};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// Every family and every format.
fn checkpoints() -> Vec<PathBuf> {
    let entries =
        [fixtures(), fixtures().join("families")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    folders.retain(|folder| folder.join("expected.safetensors").exists());
    assert!(folders.len() >= 52);
    folders
}

fn exact(count: usize) -> Ranks {
    Ranks::on_host((0..count).map(|_| Arc::new(Reference::exact(Cpu)) as _).collect())
}

fn split(ranks: Ranks) -> (Arc<dyn Backend>, Placement) {
    (Arc::clone(ranks.first()), Placement { ranks: Some(ranks), host_experts: None })
}

fn load(folder: &Path, (backend, placement): &(Arc<dyn Backend>, Placement), quantize: Option<Bits>) -> Box<dyn Model> {
    let options = LoadOptions {
        quantize,
        float_vocabulary: quantize.is_none(),
        placement: Some(placement),
        ..Default::default()
    };
    tallow_model::load(folder, backend.as_ref(), options)
        .unwrap_or_else(|error| panic!("{}: {error}", folder.display()))
}

/// Ours and the reference's, for a fixture's tokens in chunks that end at `ends`, or at its last token.
fn logits(folder: &Path, on: &(Arc<dyn Backend>, Placement), quantize: Option<Bits>, ends: &[usize]) -> [Tensor; 2] {
    let expected = candle_core::safetensors::load(folder.join("expected.safetensors"), &Cpu).unwrap();
    let tokens: Vec<_> = expected["tokens"].to_vec1::<i64>().unwrap().iter().map(|&id| id as u32).collect();
    let (model, mut start) = (load(folder, on, quantize), 0);
    let mut state = model.new_state(on.0.as_ref(), Capacity::of_each(20)).unwrap();
    let step = |&end: &usize| {
        let (mut batch, chunk) = (Batch::default(), &tokens[start..end.min(tokens.len())]);
        batch.push(chunk, start, Place::fixed(0..20, 0), chunk.len());
        start += chunk.len();
        model.forward(&batch, &mut state).unwrap().to_tensor().unwrap()
    };
    let ours = Tensor::cat(&ends.iter().map(step).collect::<Vec<_>>(), 0).unwrap();
    [ours.narrow(1, 0, expected["logits"].dims()[1]).unwrap(), expected["logits"].narrow(0, 0, start).unwrap()]
}

/// Each row's largest error, smallest first.
fn errors([ours, theirs]: [Tensor; 2]) -> Vec<f32> {
    let mut errors: Vec<f32> = (ours - theirs).and_then(|difference| difference.abs()?.max(1)?.to_vec1()).unwrap();
    errors.sort_by(f32::total_cmp);
    errors
}

/// Three ranks divide nothing evenly, and four outnumber some layers' heads. Logits have a spread of about 2.
#[test]
fn any_number_of_ranks_gives_the_same_logits() {
    for (folder, count) in checkpoints().iter().flat_map(|folder| [1, 2, 3, 4].map(|count| (folder, count))) {
        let worst = errors(logits(folder, &split(exact(count)), None, &[21, 22, 150])).pop().unwrap();
        assert!(worst < 2e-4, "{} on {count} ranks: {worst}", folder.display());
    }
}

#[test]
fn ranks_may_outnumber_experts_and_quantize_as_one_does() {
    for name in ["laguna", "deepseek-v4", "inkling", "kimi-k3", "qwen3.5-moe"] {
        let folder = fixtures().join("families").join(name);
        let both = [1, 8].map(|count| logits(&folder, &split(exact(count)), Some(Bits::Four), &[40])[0].clone());
        let worst = errors(both).pop().unwrap();
        assert!(worst < 2e-4, "{name}: {worst}");
    }
}

/// As on one rank, rounding tips near ties in these random routers, and a row's result doesn't depend on its batch.
#[test]
fn the_tuned_kernels_stay_close_and_repeatable() {
    for (folder, count) in checkpoints().iter().flat_map(|folder| [2, 4].map(|count| (folder, count))) {
        let on = split(Device::cpu().open_ranks(count, count).unwrap());
        let [whole, pieces] = [&[40][..], &[1, 22, 40]].map(|ends| logits(folder, &on, None, ends));
        assert_eq!(errors([whole[0].clone(), pieces[0].clone()]).pop(), Some(0.0), "{}", folder.display());
        let is_packed = fs::read_to_string(folder.join("config.json")).unwrap().contains("quantization_config");
        let usual = errors(whole)[20];
        assert!(usual < if is_packed { 0.3 } else { 0.02 }, "{} on {count} ranks: {usual}", folder.display());
    }
}

#[cfg(feature = "emulator")]
#[test]
fn gpus_work_as_ranks_and_with_experts_on_the_host() {
    let cases = [
        ("laguna-w4", 2, 0),
        ("deepseek-v4-w4", 1, 9),
        ("inkling-w4", 4, 1),
        ("kimi-k3-w3", 2, 1),
        ("qwen3.5-moe-w4", 3, 0),
    ];
    for (name, count, layers) in cases {
        let (backend, mut placement) = split(
            Device::Emulated { chip: tallow_kernels::Chip::Ampere, backwards: false }.open_ranks(count, 1).unwrap(),
        );
        placement.host_experts = Some(tallow_model::HostExperts { cpu: Device::cpu().open(1).unwrap(), layers });
        let on = (backend, placement);
        let errors = errors(logits(&fixtures().join("families").join(name), &on, None, &[36, 37, 38, 39, 40]));
        assert!(errors[20] < 0.15 && errors[35] < 0.5, "{name}: {errors:?}");
        let activity = on.0.accelerator().unwrap().take_activity();
        assert!(
            activity.replays > 0 && activity.kernels.contains("experts_route") == (layers < 9),
            "{name}: {activity:?}"
        );
    }
}

/// What the first rank holds, which is the most, as a multiple of an equal share of the weights.
fn excess(folder: &Path, count: usize) -> f64 {
    let [whole, first] = [1, count].map(|count| {
        let options = LoadOptions { placement: Some(&split(exact(count)).1), ..Default::default() };
        tallow_model::inspect(folder, options).unwrap().weight_bytes as f64
    });
    first * count as f64 / whole
}

/// The fixtures are so small that five experts deal out unevenly, and what every rank needs weighs much.
#[test]
fn each_rank_holds_near_its_share() {
    let shapes = ["llama-8b", "laguna", "deepseek-v4", "inkling"]
        .map(|name| shapes::checkpoint(&fixtures().join("shapes").join(name)));
    // In DeepSeek's, that is half: the index, the compressors and the hyper-connections.
    let limits = |folder: &Path| if folder.to_string_lossy().contains("deepseek") { [1.7, 3.1] } else { [1.25, 1.9] };
    let tiny =
        checkpoints().into_iter().flat_map(|folder| [0, 1].map(|at| (folder.clone(), 2 << at, limits(&folder)[at])));
    for (folder, count, limit) in tiny.chain(shapes.iter().map(|folder| (folder.path().into(), 8, 1.03))) {
        let excess = excess(&folder, count);
        assert!((1.0..limit).contains(&excess), "{} on {count}: {excess}", folder.display());
    }
}

/// What is counted above is what a device then gives out.
#[cfg(feature = "emulator")]
#[test]
fn a_gpu_gives_out_only_its_share() {
    let folder = shapes::checkpoint(&fixtures().join("shapes/llama-small"));
    let [whole, half] = [1, 2].map(|count| {
        let (backend, placement) = split(
            Device::Emulated { chip: tallow_kernels::Chip::Ampere, backwards: false }.open_ranks(count, 1).unwrap(),
        );
        let free = || backend.accelerator().unwrap().free_memory().unwrap() as f64;
        let (before, options) = (free(), LoadOptions { placement: Some(&placement), ..Default::default() });
        let _model =
            tallow_model::Checkpoint::invent(folder.path(), backend.as_ref(), options).unwrap().load().unwrap();
        before - free()
    });
    assert!((0.5..0.65).contains(&(half / whole)), "{half} of {whole}");
}

#[test]
fn a_rank_that_fails_stops_the_others_for_good() {
    for panics in [false, true] {
        let (ranks, x) = (exact(3), Tensor::new(&[[1f32]], &Cpu).unwrap().into());
        let on = split(ranks.clone());
        let model = load(&fixtures().join("llama-f32"), &on, None);
        let failure = ranks.step(ranks.members.iter().collect(), |rank| match rank.index {
            1 if panics => panic!("on purpose"),
            1 => candle_core::bail!("no memory"),
            _ => rank.collective.sum(&x),
        });
        let expected = if panics { "rank 1 failed: it panicked" } else { "rank 1 failed: no memory" };
        let mut state = model.new_state(on.0.as_ref(), Capacity::of_each(1)).unwrap();
        for message in [
            failure.err().unwrap().to_string(),
            ranks.alarm.wait().into(),
            model.forward(&Batch::default(), &mut state).err().unwrap().to_string(),
        ] {
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
