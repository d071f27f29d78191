//! Compares a device's operations with their references: in tests, at start-up and in `tallow check`.

mod feed;
mod products;
mod rows;
mod sampling;
mod sequences;
mod trial;
mod weights;

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{Result, bail};

use self::trial::Trial;
use crate::{Backend, Device};

/// A GPU plans as if it had only this many, so that small shapes take the paths of large ones.
const MULTIPROCESSORS: usize = 4;

type Comparison = dyn Fn(&mut Trial) -> Result<()> + Send + Sync;

/// One comparison, on inputs that its seed decides.
pub struct Case {
    pub name: String,
    /// The start of the names of the GPU kernels that it is aimed at. Empty for what they all rest on.
    aim: String,
    seed: u64,
    run: Box<Comparison>,
}

impl Case {
    fn new(aim: &str, run: impl Fn(&mut Trial) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { name: aim.trim_end_matches('_').into(), aim: aim.into(), seed: 0, run: Box::new(run) }
    }

    /// A few small cases that between them launch every GPU kernel.
    pub fn for_each_kernel() -> Vec<Self> {
        let probe = |trial: &mut Trial| trial.backend.accelerator().map_or(Ok(()), |device| device.probe());
        let basics = [Self::new("primitives", probe), Self::new("graphs", rows::replayed)];
        let others = [products::aimed(), rows::aimed(), sequences::aimed(), sampling::aimed()];
        basics.map(|case| Self { aim: String::new(), ..case }).into_iter().chain(others.into_iter().flatten()).collect()
    }

    /// Every operation, on many awkward shapes.
    pub fn sweep() -> Vec<Self> {
        type Sweep = (&'static str, u64, fn(&mut Trial) -> Result<()>);
        let sweeps: [Sweep; 9] = [
            ("linear layers", 150, products::any_linear),
            ("MLPs and experts", 60, products::any_feed_forward),
            ("row operations", 30, rows::all),
            ("paged attention", 28, sequences::any_attention),
            ("latent attention", 12, sequences::any_latents),
            ("convolutions", 8, sequences::convolution),
            ("delta rules", 8, sequences::delta_rule),
            ("pooling", 8, sequences::pooling),
            ("sampling", 4, sampling::compare),
        ];
        let cases = |(name, seeds, run): Sweep| (0..seeds).map(move |seed| Self { seed, ..Self::new(name, run) });
        sweeps.into_iter().flat_map(cases).collect()
    }
}

/// Runs cases on a back end of its own.
pub struct Checker {
    backend: Arc<dyn Backend>,
    /// The GPU kernels that they have launched.
    pub kernels: BTreeSet<&'static str>,
}

impl Checker {
    pub fn new(device: Device, threads: usize) -> Result<Self> {
        Ok(Self { backend: device.open_within(threads, MULTIPROCESSORS)?, kernels: BTreeSet::new() })
    }

    pub fn device_name(&self) -> Option<&str> {
        self.backend.accelerator().map(|device| device.name())
    }

    /// After a kernel has faulted, every later case fails for that reason alone.
    pub fn is_broken(&self) -> bool {
        self.backend.accelerator().is_some_and(|device| device.pipeline().and_then(|pipeline| pipeline.wait()).is_err())
    }

    pub fn run(&mut self, case: &Case) -> Result<()> {
        let outcome = (case.run)(&mut Trial::new(self.backend.as_ref(), case.seed));
        let launched = self.backend.accelerator().map(|device| device.take_activity().kernels).unwrap_or_default();
        self.kernels.extend(&launched);
        let Err(error) = outcome else { return Ok(()) };
        let kernels = Vec::from_iter(launched).join(", ");
        let suspects = if kernels.is_empty() { kernels } else { format!(" (kernels: {kernels})") };
        bail!("{}, case {}, disagrees with its reference{suspects}: {error}", case.name, case.seed)
    }

    /// Checks the basics, and each of `kernels` along with its variants for other sizes of step.
    pub fn run_for(&mut self, kernels: &BTreeSet<&str>) -> Result<()> {
        let is_needed = |case: &&Case| kernels.iter().any(|kernel| kernel.starts_with(&case.aim));
        Case::for_each_kernel().iter().filter(is_needed).try_for_each(|case| self.run(case))
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;
    use crate::Chip;

    const EMULATOR: Device = Device::Emulated { chip: Chip::Ampere, backwards: false };

    #[test]
    fn every_kernel_is_launched_by_a_case_that_is_aimed_at_it() {
        let mut missed = crate::gpu::KERNELS.to_vec();
        // Each has sizes of tile that the other doesn't use.
        for device in Chip::ALL.map(|chip| Device::Emulated { chip, backwards: false }) {
            let mut checker = Checker::new(device, 1).unwrap();
            for case in Case::for_each_kernel() {
                checker.run(&case).unwrap();
                let launched = std::mem::take(&mut checker.kernels);
                missed.retain(|kernel| !(launched.contains(kernel) && kernel.starts_with(&case.aim)));
            }
        }
        // No model runs without these two, and no product or attention is checked without them.
        assert_eq!(missed, ["prepare", "store"]);
    }

    #[test]
    fn a_disagreement_names_the_kernel() {
        let wrong = Case::new("row_", |trial| {
            let x = trial.rows(2, 3)?;
            trial.compare(&trial.backend.row_ops().add(&x, &x)?, &x, 0.1)
        });
        let error = Checker::new(EMULATOR, 1).unwrap().run(&wrong).unwrap_err().to_string();
        assert!(error.contains("(kernels: row_combine): element 0"), "{error}");
    }
}
