//! Every tuned operation on every device that this build has: each instruction set, and the CUDA and Metal
//! kernels in both orders of their threads.

use candle_core::{DType, Device::Cpu, Tensor};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tallow_kernels::check::{Case, Checker};
use tallow_kernels::*;

fn tuned_devices() -> impl Iterator<Item = Device> {
    Device::available().filter(|device| !matches!(device, Device::Reference))
}

fn run(devices: impl Iterator<Item = Device>, cases: &[Case]) {
    let failures = |device: Device| {
        let mut checker = Checker::new(device, 3).unwrap();
        cases.iter().filter_map(move |case| checker.run(case).err()).map(move |error| format!("{device}: {error}"))
    };
    let failures: Vec<_> = devices.flat_map(failures).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn a_case_for_each_kernel() {
    run(tuned_devices(), &Case::for_each_kernel());
}

#[test]
fn awkward_shapes() {
    // The emulators are slow, and share nearly all their barriers, so each goes in only one order.
    let skipped = ["cuda-emulated", "hopper-emulated-backwards", "metal-emulated-backwards"];
    run(tuned_devices().filter(|device| !skipped.contains(&&*device.to_string())), &Case::sweep());
}

/// Activations far beyond the range of `f16`, too.
#[test]
fn the_largest_codes_do_not_overflow() {
    const ACTIVATION: f32 = -(1 << 20) as f32;
    for (device, bits) in tuned_devices().flat_map(|device| Bits::ALL.map(|bits| (device, bits))) {
        let (backend, x) = (device.open(2).unwrap(), Tensor::new(&[[ACTIVATION; 256]], &Cpu).unwrap().into());
        for (word, code, zero) in [(u32::MAX, bits.max_code(), 0), (0, 0, bits.max_code())] {
            let weights = Grouped {
                levels: Levels::Integers(bits),
                outputs: 1,
                group_of_input: vec![0; 256],
                codes: vec![word; bits.words(256)],
                scales: vec![1.0],
                zeros: vec![zero],
            };
            let y = backend.linear(vec![Weights::Grouped(weights).into()]).unwrap().forward(&x, Fused::NONE).unwrap();
            let expected = 256.0 * ACTIVATION * (f32::from(code) - f32::from(zero));
            assert!((values(&y.to_tensor().unwrap())[0] / expected - 1.0).abs() <= 1e-6, "{device}, {bits:?}");
        }
    }
}

#[test]
fn scale_search_beats_rounding_to_the_range() {
    let rng = &mut StdRng::seed_from_u64(0);
    let weights = (0..37 * 112).map(|_| (0..3).map(|_| rng.random_range(-1f32..1.0)).sum::<f32>());
    let weights = Tensor::from_iter(weights, &Cpu).unwrap().reshape((37, 112)).unwrap();
    let weights = weights.slice_assign(&[0..1, 0..112], &Tensor::zeros((1, 112), DType::F32, &Cpu).unwrap()).unwrap();
    for bits in Bits::ALL {
        let rounded = Weights::Grouped(quantize(&weights, bits, 32).unwrap()).to_f32(&Cpu).unwrap();
        let error: f32 = values(&rounded).iter().zip(values(&weights)).map(|(a, b)| (a - b).powi(2)).sum();
        let plain_error = |group: &[f32]| -> f32 {
            let (low, high) = group.iter().fold((0f32, 1e-9f32), |(low, high), &x| (low.min(x), high.max(x)));
            let step = (high - low) / f32::from(bits.max_code());
            group.iter().map(|x| (x - (x / step).round() * step).powi(2)).sum()
        };
        let plain: f32 = values(&weights).chunks(112).flat_map(|row| row.chunks(32)).map(plain_error).sum();
        assert!(error < plain * if bits == Bits::Eight { 1.0 } else { 0.9 }, "{bits:?}: {error} against {plain}");
    }
}

#[test]
fn the_operations_of_image_encoders() {
    let reference = Reference::new(Cpu).image_ops();
    let rng = &mut StdRng::seed_from_u64(0);
    for (isa, (rows, heads, head_dim)) in
        Isa::available().flat_map(|isa| [(1, 1, 4), (37, 3, 24), (130, 2, 64)].map(|shape| (isa, shape)))
    {
        let (ops, width) = (isa.backend(3).unwrap().image_ops(), heads * head_dim);
        let mut random = |len| Tensor::from_iter((0..len).map(|_| rng.random_range(-1f32..2.0)), &Cpu).unwrap();
        let qkv = Rows::from(random(rows * 3 * width).reshape((rows, ())).unwrap()).split(3).unwrap();
        let norm = LayerNorm { weight: random(width), bias: random(width), eps: 1e-6 };
        let all = |ops: &dyn ImageOps| {
            let results = [
                ops.layer_norm(&qkv[0], &norm),
                ops.gelu(&qkv[1]),
                ops.attend_fully([&qkv[0], &qkv[1], &qkv[2]], heads),
            ];
            results.map(|rows| values(&rows.unwrap().to_tensor().unwrap()))
        };
        // Attention rounds keys and values to f16.
        for ((tuned, expected), limit) in all(&*ops).into_iter().zip(all(&*reference)).zip([1e-5, 1e-5, 3e-3]) {
            assert_eq!(tuned.len(), expected.len());
            assert!(tuned.iter().zip(expected).all(|(a, b)| (a - b).abs() < limit), "{}, {rows} rows", isa.name());
        }
    }
}
