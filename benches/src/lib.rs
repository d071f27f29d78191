//! Inputs that the benchmarks share.

use candle_core::{Device, Tensor};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tallow_kernels::{Bits, Levels, Weights};
use tallow_model::{Form, invent_matrix};

pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn uniform(len: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(len as u64);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

pub fn matrix(rows: usize, columns: usize) -> Tensor {
    Tensor::from_vec(uniform(rows * columns), (rows, columns), &Device::Cpu).expect("the length fits the shape")
}

/// Symmetric, in groups of 128, as AutoRound writes by default.
pub fn grouped(bits: Bits, outputs: usize, inputs: usize) -> Weights {
    let form = Form::Grouped { levels: Levels::Integers(bits), groups: inputs.div_ceil(128) };
    invent_matrix(form, outputs, inputs).expect("codes take no tensor")
}
