//! Runs the kernel that tries each primitive.

use candle_core::{Result, bail};

use super::Gpu;
use super::abi::{PROBE, PROBE_SHARED_BYTES, Probe, WARP};
use crate::Rows;

const PRIMITIVES: [&str; 7] = [
    "shuffles",
    "products of f16",
    "products of bf16",
    "matrix loads",
    "copies to shared memory",
    "rounding and infinities",
    "unpacking",
];

pub fn run(gpu: &Gpu) -> Result<()> {
    let (words, mistakes) = (gpu.borrow::<u32>(WARP)?, gpu.rows(1, PRIMITIVES.len())?);
    let args = Probe { words: words.address, mistakes: mistakes.target()?.data };
    gpu.queue().push(PROBE, [1; 3], PROBE_SHARED_BYTES, args)?;
    let mistakes = Rows::from(mistakes).to_tensor()?.flatten_all()?.to_vec1::<f32>()?;
    let wrong: Vec<_> =
        PRIMITIVES.into_iter().zip(mistakes).filter(|&(_, count)| count != 0.0).map(|(name, _)| name).collect();
    if !wrong.is_empty() {
        bail!("wrong results from {}", wrong.join(", "));
    }
    Ok(())
}
