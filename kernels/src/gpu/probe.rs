//! Runs the kernel that tries each primitive.

use candle_core::{Result, bail};

use super::Gpu;
use super::abi::{PROBE, Probe, WARP};
use crate::Rows;

const PRIMITIVES: [&str; 5] = ["mma on f16", "mma on bf16", "ldmatrix", "cp.async", "16-bit arithmetic"];

pub fn run(gpu: &Gpu) -> Result<()> {
    let (words, mistakes) = (gpu.borrow::<u32>(WARP)?, gpu.rows(1, PRIMITIVES.len())?);
    gpu.launch(PROBE, [1; 3], Probe { words: words.address, mistakes: mistakes.target()?.data })?;
    let mistakes = Rows::from(mistakes).to_tensor()?.flatten_all()?.to_vec1::<f32>()?;
    let wrong: Vec<_> =
        PRIMITIVES.into_iter().zip(mistakes).filter(|&(_, count)| count != 0.0).map(|(name, _)| name).collect();
    if !wrong.is_empty() {
        bail!("wrong results from {}", wrong.join(", "));
    }
    Ok(())
}
