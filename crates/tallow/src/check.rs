//! `tallow check`, and the shorter check that a GPU gets before it serves.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tallow_kernels::check::{Case, Checker};
use tallow_kernels::{Backend, Device};
use tallow_service::Loaded;

use crate::placement::{MOST_RANKS, open_ranks};

const THREADS: usize = 2;

#[derive(clap::Args)]
pub struct Options {
    /// What to check: auto, cuda, metal or cpu, as for `serve`
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Only one small case for each kernel
    #[arg(long)]
    quick: bool,
    /// Also check the sums of so many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    tensor_parallel: u16,
}

pub async fn run(Options { device, quick, tensor_parallel }: Options) -> Result<()> {
    let (mut checker, mut failures) = (Checker::new(device, THREADS)?, 0);
    let (version, system) = (env!("CARGO_PKG_VERSION"), [std::env::consts::OS, std::env::consts::ARCH].join(" "));
    writeln!(stdout(), "tallow {version}, {system}, {}", checker.device_name().unwrap_or(&device.to_string()))?;
    let cases: Vec<_> =
        Case::for_each_kernel().into_iter().chain(if quick { Vec::new() } else { Case::sweep() }).collect();
    for alike in cases.chunk_by(|a, b| a.name == b.name) {
        let start = Instant::now();
        let errors: Vec<_> = alike.iter().filter_map(|case| checker.run(case).err()).collect();
        let (verdict, passed) = (if errors.is_empty() { "ok" } else { "FAILED" }, alike.len() - errors.len());
        writeln!(stdout(), "{verdict:6} {:20} {passed} of {} in {:.1?}", alike[0].name, alike.len(), start.elapsed())?;
        errors.iter().try_for_each(|error| writeln!(stdout(), "       {error}"))?;
        failures += errors.len();
        ensure!(errors.is_empty() || !checker.is_broken(), "the first of those failures left the device unusable");
    }
    ensure!(failures == 0, "{failures} of {} cases failed", cases.len());
    writeln!(stdout(), "All {} cases agree with their references.", cases.len())?;
    if tensor_parallel > 1 {
        open_ranks(device, tensor_parallel.into(), THREADS).await?;
        writeln!(stdout(), "The sums of {tensor_parallel} ranks are exact.")?;
    }
    Ok(())
}

/// Rehearses the models' steps on a GPU, which also takes their scratch, and checks the kernels that they use.
pub fn before_serving(device: Device, backend: &dyn Backend, models: &[Loaded]) -> Result<()> {
    let (Some(gpu), start) = (backend.accelerator(), Instant::now()) else { return Ok(()) };
    models.iter().try_for_each(Loaded::rehearse).context("can't fit a step on the GPU")?;
    let advice = "the GPU can't be trusted to serve. Please report this, with the output of `tallow check`. \
        An H100 or H200 has other kernels to try, with TALLOW_CUDA_OFF=warpgroups";
    let mut checker = Checker::new(device, THREADS)?;
    checker.run_for(&gpu.take_activity().kernels).context(advice)?;
    tracing::info!("Checked {} kernels in {:.1} s", checker.kernels.len(), start.elapsed().as_secs_f32());
    Ok(())
}
