//! From names on the command line to running models.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use tallow_engine::{CachePlan, LONGEST_DRAFT};
use tallow_kernels::{Alarm, Bits, Device, PAGE_TOKENS};
use tallow_model::LoadOptions;
use tallow_service::{Card, Loaded, ServedModel};

use crate::check;
use crate::placement::{self, Devices};
use crate::progress::Progress;
use crate::source::{self, Source};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM3-3B";

#[derive(clap::Args)]
#[group(id = "load")]
pub struct Options {
    /// Hub ids, folders, model cards, catalog ids or CATALOG_ID=SOURCE; the first is the default [default: HuggingFaceTB/SmolLM3-3B at 4 bits]
    #[arg(value_name = "MODEL")]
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
    /// Where those are kept for the next start [default: tallow in your cache folder]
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
        let devices = self.placement.open(self.device, threads)?;
        let backend = &devices.backend;
        let mut device =
            backend.accelerator().map_or(format!("{} with {threads} threads", self.device), |gpu| gpu.name().into());
        if devices.ranks() > 1 {
            device += &format!(", as {} ranks", devices.ranks());
        }

        let mut loaded = Vec::new();
        for (card, source) in &sources {
            let (card, folder) = match source {
                Source::Folder(folder) => (card.clone(), folder.clone()),
                Source::Hub(repository) => (card.clone(), repository.fetch().await?),
                Source::Base { .. } => continue,
            };
            let draft = draft_folder(&card).await?;
            let (id, devices, start) = (card.id.clone(), devices.clone(), Instant::now());
            let progress = Progress::new(format!("Loading {id}"));
            let load = move || {
                let Devices { backend, placement } = &devices;
                let options = LoadOptions { placement: Some(placement), ..card.load_options() };
                devices.check_room(&tallow_model::inspect(&folder, options)?)?;
                let model = Loaded::placed(card, &folder, backend.clone(), placement, &|done, total| {
                    progress.set(done, total)
                })?;
                draft.iter().try_fold(model, |model, folder| model.with_draft(folder)).context("its draft model")
            };
            loaded.push(tokio::task::spawn_blocking(load).await?.with_context(|| format!("can't load {id}"))?);
            eprintln!("Loaded {id} in {:.1} s, on {device}", start.elapsed().as_secs_f32());
        }
        check::before_serving(self.device, backend.as_ref(), &loaded)?;
        let running = self.start(loaded, &devices)?;
        let served = sources.into_iter().filter_map(|(card, _)| {
            let weights = running.iter().find(|model| model.card.answers_to(card.base.as_ref().unwrap_or(&card.id)))?;
            eprintln!("Serving {}, with a context of {} tokens", card.id, weights.context_length());
            Some(weights.with_card(card))
        });
        Ok((served.collect(), devices.placement.ranks.map(|ranks| ranks.alarm)))
    }

    fn sources(&self) -> Result<Vec<(Card, Source)>> {
        let (names, quantize) = match &self.models[..] {
            [] => (&[DEFAULT_MODEL.to_owned()][..], self.quantize.or(Some(Bits::Four))),
            names => (names, self.quantize),
        };
        let mut sources = source::resolve_all(names)?;
        let cache = self.cache_dir.clone().or_else(|| Some(dirs::cache_dir()?.join("tallow")));
        for (card, _) in &mut sources {
            card.quantize = quantize.or(card.quantize);
            card.draft_tokens = self.draft_tokens.map(usize::from).or(card.draft_tokens);
            card.cache = cache.as_ref().map(|cache| cache.join("quantized"));
        }
        Ok(sources)
    }

    /// Splits the budget so that every model can cache the same number of tokens.
    fn start(&self, mut loaded: Vec<Loaded>, devices: &Devices) -> Result<Vec<ServedModel>> {
        let backend = devices.backend.as_ref();
        // The rest of a GPU is for graphs, and for scratch that grows with the context.
        let percent = if backend.accelerator().is_some_and(|gpu| !gpu.shares_host_memory()) { 90 } else { 50 };
        let available = ByteSize(devices.free_memory()?);
        let budget = self.kv_cache.unwrap_or(ByteSize(available.0 * percent / 100));
        if budget > available {
            bail!("--kv-cache is {budget}, and only {available} of memory is free");
        }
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
        eprintln!("KV cache: {budget}, or {tokens} tokens for each model");
        Ok(models)
    }
}

/// A draft model changes no answer, so a model is served without one that can't be downloaded.
async fn draft_folder(card: &Card) -> Result<Option<PathBuf>> {
    let Some(draft) = card.draft.as_ref().filter(|_| card.draft_tokens != Some(0)) else { return Ok(None) };
    let Source::Hub(repository) = source::weights(draft, Path::new(""))? else { return Ok(Some(draft.into())) };
    let warn = |error: &anyhow::Error| tracing::warn!("{} goes without its draft model: {error:#}", card.id);
    Ok(repository.fetch().await.inspect_err(warn).ok())
}

/// A core's second hardware thread adds little to kernels that already fill its vector units.
fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}
