//! Weights made up to fit a header, for timing a model that isn't at hand.

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use tallow_kernels::{Grouped, Levels, Weights};

use crate::Result;
use crate::checkpoint::Form;

/// The values keep activations at about their size, as very small or infinite ones would change the timing.
pub fn invent_matrix(form: Form, outputs: usize, inputs: usize) -> Result<Weights> {
    let size = (inputs as f32).sqrt().recip();
    Ok(match form {
        Form::Float(dtype) => {
            let values = noise(outputs * inputs).map(|word| word as i32 as f32 / i32::MAX as f32 * size).collect();
            Weights::Float(Tensor::from_vec(values, (outputs, inputs), &Device::Cpu)?.to_dtype(dtype)?)
        }
        Form::Grouped { levels, groups } => {
            let (zero, largest, keep) = match levels {
                Levels::Integers(bits) => (1 << (bits.count() - 1), 1 << (bits.count() - 1), u32::MAX),
                Levels::E2m1 => (0, 8, u32::MAX),
                // Even codes are never NaN.
                Levels::E4m3 => (0, 256, 0xfefe_fefe),
            };
            let scale = half::f16::from_f32(size / largest as f32).to_f32();
            Weights::Grouped(Grouped {
                levels,
                outputs,
                group_of_input: Grouped::consecutive(inputs, inputs.div_ceil(groups)),
                codes: noise(outputs * levels.bits().words(inputs)).map(|word| word & keep).collect(),
                // Integer levels have a mean below zero. With one sign, it would make all tokens' activations alike.
                scales: noise(outputs * groups).map(|word| scale.copysign(word as i32 as f32)).collect(),
                zeros: vec![zero; outputs * groups],
            })
        }
    })
}

fn noise(len: usize) -> impl IndexedParallelIterator<Item = u32> {
    (0..len)
        .into_par_iter()
        .map(|at| ((at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_pow(2) >> 32) as u32)
}
