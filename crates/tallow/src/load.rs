//! From names on the command line to running models.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use tallow_engine::{CachePlan, LONGEST_DRAFT};
use tallow_kernels::{Alarm, Bits, Device, PAGE_TOKENS};
use tallow_service::{Card, Loaded, ServedModel};

use crate::check;
use crate::placement::{self, Devices, watched};
use crate::progress::Progress;
use crate::source::{self, Source};

#[derive(clap::Args)]
#[group(id = "load")]
#[command(next_help_heading = "Models")]
pub struct Options {
    /// Hub ids (org/name, or org/name@revision), folders, model cards or catalog ids; the first is the default [default: HuggingFaceTB/SmolLM3-3B at 4 bits]
    #[arg(value_name = "MODEL", help_heading = None)]
    models: Vec<String>,
    /// What computes: auto, cuda, metal, cpu, one instruction set (cpu-avx512, cpu-avx2, cpu-neon, cpu-portable) or reference
    #[arg(long, default_value = "auto")]
    device: Device,
    #[command(flatten)]
    placement: placement::Options,
    /// Compute threads [default: one for each physical core that this process may use]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Quantize float checkpoints while loading them
    #[arg(long, value_name = "w8|w4|w3")]
    quantize: Option<Bits>,
    /// Where weights that were quantized while loading are kept [default: tallow in your cache folder]
    #[arg(long, value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,
    /// Tokens in each speculative draft; 0 turns speculation off [default: as many as are measured to pay]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=LONGEST_DRAFT as i64))]
    draft_tokens: Option<u8>,
    /// Memory for the KV caches of all models on each rank, such as 4GiB [default: half of what is then free, or 90% on an NVIDIA GPU]
    #[arg(long, value_name = "SIZE")]
    kv_cache: Option<ByteSize>,
}

impl Options {
    /// Also returns the alarm of any ranks.
    pub async fn models(self) -> Result<(Vec<ServedModel>, Option<Alarm>)> {
        let sources = self.sources()?;
        let threads = self.threads.map_or_else(default_threads, usize::from);
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        let devices = self.placement.open(self.device, threads).await?;
        // A cache that is too large already is refused before the long load.
        self.kv_budget(&devices)?;
        let backend = &devices.backend;
        let mut device =
            backend.accelerator().map_or(format!("{} with {threads} threads", self.device), |gpu| gpu.name().into());
        if devices.ranks() > 1 {
            device += &format!(", as {} ranks", devices.ranks());
        }

        let mut loaded = Vec::new();
        for (card, source) in sources.iter().filter(|(card, _)| !card.is_profile()) {
            let (model, time) =
                load(card, source, &devices).await.with_context(|| format!("can't load {}", card.id))?;
            tracing::info!("Loaded {} in {:.1} s, on {device}", card.id, time.as_secs_f32());
            loaded.push(model);
        }
        let alarm = devices.alarm();
        let start = move || {
            check::before_serving(self.device, devices.backend.as_ref(), &loaded)?;
            self.start(loaded, &devices)
        };
        let running = watched(alarm.clone(), start).await?;
        let served = sources.into_iter().filter_map(|(card, _)| {
            let weights = running.iter().find(|model| model.card.answers_to(card.base.as_ref().unwrap_or(&card.id)))?;
            tracing::info!("Serving {}, with a context of {} tokens", card.id, weights.context_length());
            Some(weights.with_card(card))
        });
        Ok((served.collect(), alarm))
    }

    fn sources(&self) -> Result<Vec<(Card, Source)>> {
        let mut sources =
            if self.models.is_empty() { vec![source::default_model()?] } else { source::resolve_all(&self.models)? };
        let cache = self.cache_dir.clone().or_else(|| Some(dirs::cache_dir()?.join("tallow")));
        for (card, _) in &mut sources {
            card.quantize = self.quantize.or(card.quantize);
            card.draft_tokens = self.draft_tokens.map(usize::from).or(card.draft_tokens);
            card.cache = cache.as_ref().map(|cache| cache.join("quantized"));
        }
        Ok(sources)
    }

    fn kv_budget(&self, devices: &Devices) -> Result<ByteSize> {
        // The rest of a GPU is for graphs, and for scratch that grows with the context.
        let percent = if devices.backend.accelerator().is_some_and(|gpu| !gpu.shares_host_memory()) { 90 } else { 50 };
        let free = ByteSize(devices.free_memory()?);
        let budget = self.kv_cache.unwrap_or(ByteSize(free.0 * percent / 100));
        ensure!(budget <= free, "--kv-cache is {budget}, and only {free} of memory is free: lower it, or leave it out");
        Ok(budget)
    }

    /// Splits the budget so that every model can cache the same number of tokens.
    fn start(&self, mut loaded: Vec<Loaded>, devices: &Devices) -> Result<Vec<ServedModel>> {
        let (backend, budget) = (devices.backend.as_ref(), self.kv_budget(devices)?);
        let share = budget.0 / loaded.len().max(1) as u64;
        let for_images: u64 = loaded.iter_mut().map(|model| model.take_image_cache(share)).sum();
        let footprints: Vec<_> = loaded.iter().map(Loaded::footprint).collect();
        let tokens = CachePlan::tokens_within(&footprints, budget.0 - for_images, backend);
        if tokens == 0 {
            let least =
                footprints.iter().map(|&footprint| CachePlan::new(footprint, PAGE_TOKENS, backend).bytes()).sum();
            bail!("a --kv-cache of {budget} is too small: these models need at least {}", ByteSize(least));
        }
        let models: Vec<_> = loaded.into_iter().map(|model| model.serve(tokens)).collect::<Result<_, _>>()?;
        tracing::info!("KV cache: {budget}, or {tokens} tokens for each model");
        Ok(models)
    }
}

/// Also returns the time that it took, once it was downloaded.
async fn load(card: &Card, source: &Source, devices: &Devices) -> Result<(Loaded, Duration)> {
    let folder = match source {
        Source::Folder(folder) => folder.clone(),
        Source::Hub(repository) => repository.fetch(|headers| devices.check_room(card, headers)).await?,
        Source::Base { .. } => bail!("a profile has no weights"),
    };
    let draft = draft_folder(card).await?;
    let (card, devices, start) = (card.clone(), devices.clone(), Instant::now());
    watched(devices.alarm(), move || {
        devices.check_room(&card, &folder)?;
        let progress = Progress::new(format!("Loading {}", card.id));
        let report = |done, total| progress.set(done, total);
        let model = Loaded::placed(card, &folder, devices.backend, &devices.placement, &report)?;
        let model = draft.iter().try_fold(model, |model, folder| model.with_draft(folder));
        Ok((model.context("its draft model")?, start.elapsed()))
    })
    .await
}

/// A draft model changes no answer, so a model is served without one that can't be downloaded.
async fn draft_folder(card: &Card) -> Result<Option<PathBuf>> {
    let Some(draft) = card.draft.as_ref().filter(|_| card.draft_tokens != Some(0)) else { return Ok(None) };
    let Source::Hub(repository) = source::weights(draft, Path::new(""))? else { return Ok(Some(draft.into())) };
    let warn = |error: &anyhow::Error| tracing::warn!("{} goes without its draft model: {error:#}", card.id);
    Ok(repository.fetch(|_| Ok(())).await.inspect_err(warn).ok())
}

/// A core's second hardware thread adds little to kernels that already fill its vector units.
fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}
