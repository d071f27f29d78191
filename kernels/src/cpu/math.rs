//! Functions of each element, and sums over slices. All but [`activate`] must run inside [`Simd::vectorize`].

use super::simd::{Floats, LANES, Simd};
use crate::Activation;

/// The first elements of `values` as a vector, padded with zeros.
#[inline(always)]
pub fn load_padded<S: Simd>(simd: S, values: &[f32]) -> S::F32 {
    if let Some(whole) = values.first_chunk() {
        return simd.load(whole);
    }
    let mut padded = [0.0; LANES];
    padded[..values.len()].copy_from_slice(values);
    simd.load(&padded)
}

#[inline(always)]
pub fn map<S: Simd>(simd: S, values: &mut [f32], function: impl Fn(S::F32) -> S::F32) {
    let (vectors, tail) = values.as_chunks_mut();
    for vector in vectors {
        *vector = function(simd.load(vector)).to_array();
    }
    if !tail.is_empty() {
        let results = function(load_padded(simd, tail)).to_array();
        tail.copy_from_slice(&results[..tail.len()]);
    }
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks(), b.as_chunks());
    let mut sums = simd.splat(0.0);
    for (a, b) in a.iter().zip(b) {
        sums = simd.load(a).mul_add(simd.load(b), sums);
    }
    a_tail.iter().zip(b_tail).fold(sums.sum(), |sum, (a, b)| sum + a * b)
}

/// `sums += factor * terms`
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

/// What RMSNorm multiplies `values` by.
#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, values: &[f32], eps: f32) -> f32 {
    (dot(simd, values, values) / values.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
pub fn softmax<S: Simd>(simd: S, values: &mut [f32]) {
    let peak = simd.splat(values.iter().copied().fold(f32::MIN, f32::max));
    map(
        simd,
        values,
        #[inline(always)]
        |x| simd.exp(x - peak),
    );
    let total: f32 = values.iter().sum();
    values.iter_mut().for_each(|value| *value /= total);
}

/// `y * sigmoid(x)`
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, y: S::F32, x: S::F32) -> S::F32 {
    y / (simd.splat(1.0) + simd.exp(simd.splat(0.0) - x))
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    times_sigmoid(simd, simd.splat(1.0), x)
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    times_sigmoid(simd, x, x)
}

/// `cap * tanh(x / cap)`
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, x: S::F32, cap: f32) -> S::F32 {
    times_sigmoid(simd, simd.splat(2.0 * cap), x * simd.splat(2.0 / cap)) - simd.splat(cap)
}

#[inline(always)]
pub fn softplus<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // ln(1 + u) = 2 atanh(z), where z = u / (2 + u) is at most a third.
    let u = simd.exp(x.min(simd.splat(0.0) - x));
    let z = u / (simd.splat(2.0) + u);
    let mut series = simd.splat(2.0 / 13.0);
    for odd in [11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(z * z, simd.splat(2.0 / odd));
    }
    series.mul_add(z, x.max(simd.splat(0.0)))
}

/// Leaves `activation(gate, up)` in `gates`.
pub fn activate<S: Simd>(simd: S, activation: Activation, gates: &mut [[f32; LANES]], ups: &[[f32; LANES]]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (gate, up) in gates.iter_mut().zip(ups) {
                let (x, up) = (simd.load(gate), simd.load(up));
                let (gated, up) = match activation {
                    Activation::Silu => (silu(simd, x), up),
                    Activation::ClampedSilu { limit } => {
                        let (low, high) = (simd.splat(-limit), simd.splat(limit));
                        (silu(simd, x.min(high)), up.min(high).max(low))
                    }
                    Activation::Situ { gate_cap, up_cap } => (
                        times_sigmoid(simd, soft_cap(simd, x, gate_cap), x),
                        if let Some(cap) = up_cap { soft_cap(simd, up, cap) } else { up },
                    ),
                };
                *gate = (gated * up).to_array();
            }
        },
    );
}
