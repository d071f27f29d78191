//! `tallow inspect`: whether a model would load and fit, from its config and its tensors' headers alone.

use std::io::{Write, stdout};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use tallow_engine::CachePlan;
use tallow_kernels::{Bits, Device, PAGE_TOKENS};
use tallow_model::{Footprint, LoadOptions, Outline, Placement};
use tallow_service::Card;

use crate::memory;
use crate::placement::MOST_RANKS;
use crate::source::{self, Source};

/// One part in so many is left for each step's activations.
const WORKING_SHARE: u64 = 20;
/// A placement must leave room to cache this many tokens, or a whole context if that is shorter.
const LEAST_TOKENS: usize = 1 << 17;

#[derive(clap::Args)]
pub struct Options {
    /// A hub id, folder, model card, catalog id or CATALOG_ID=SOURCE
    model: String,
    /// As it would be when quantized while loading
    #[arg(long, value_name = "w8|w4|w3")]
    quantize: Option<Bits>,
    /// The memory to fit it in, such as 80GB [default: what is free now]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Propose a placement on so many GPUs, each with that memory
    #[arg(long, value_name = "N", requires = "memory", value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    gpus: Option<u16>,
}

pub async fn run(Options { model, quantize, memory, gpus }: Options) -> Result<()> {
    let (card, source) = source::resolve(&model)?;
    let (card, scratch) = (Card { quantize: quantize.or(card.quantize), ..card }, tempfile::tempdir()?);
    let folder = match source {
        Source::Folder(folder) => folder,
        Source::Base { name: base, .. } => bail!("{} is a profile: inspect its base, {base}", card.id),
        Source::Hub(repository) => {
            repository.fetch_headers(scratch.path()).await.with_context(|| format!("can't inspect {}", card.id))?
        }
    };
    let Outline { model_type, weight_bytes, context_length, footprint, .. } =
        tallow_model::inspect(&folder, card.load_options()).with_context(|| format!("{} is not supported", card.id))?;

    let Footprint { page_bytes, window_page_bytes, slot_bytes, window } = footprint;
    let own_bytes = slot_bytes + window.unwrap_or(0) * window_page_bytes / PAGE_TOKENS;
    writeln!(stdout(), "{} is supported: {model_type}, with a context of {context_length} tokens", card.id)?;
    writeln!(stdout(), "Weights: {}", size(weight_bytes as usize))?;
    writeln!(stdout(), "Cache: {} a token, and {} a conversation", size(page_bytes / PAGE_TOKENS), size(own_bytes))?;

    let memory = memory.map_or_else(memory::available, |memory| Ok(memory.0))?;
    if let Some(gpus) = gpus {
        return propose(&folder, card.load_options(), gpus.into(), memory);
    }
    let (cpu, room) = (Device::cpu().open(1)?, room_beside(weight_bytes, memory));
    let tokens = CachePlan::tokens_within(&[footprint], room, cpu.as_ref());
    let (plan, memory) = (CachePlan::new(footprint, tokens.max(PAGE_TOKENS), cpu.as_ref()), size(memory as usize));
    match tokens {
        0 => writeln!(
            stdout(),
            "In {memory}: it doesn't fit, and needs at least {}",
            size(((weight_bytes + plan.bytes()) * WORKING_SHARE / (WORKING_SHARE - 1)) as usize)
        )?,
        _ => writeln!(
            stdout(),
            "In {memory}: room to cache {tokens} tokens with --kv-cache {}MB, and to run {} long requests at once",
            plan.bytes().div_ceil(1_000_000),
            plan.sequences()
        )?,
    }
    Ok(())
}

/// The fewest ranks that hold the model, as replicas on the other GPUs serve more than one wider server would. If even
/// all of them don't, the fewest layers of experts on the host.
fn propose(folder: &Path, options: LoadOptions, gpus: usize, memory: u64) -> Result<()> {
    let (cpu, heading) = (Device::cpu().open(1)?, format!("On {gpus} x {}", size(memory as usize)));
    for ranks in (1..=gpus).filter(|&ranks| gpus.is_multiple_of(ranks)) {
        let placement = Placement { ranks: Some(Device::Reference.open_ranks(ranks, 1)?), host_experts: None };
        let share = tallow_model::inspect(folder, LoadOptions { placement: Some(&placement), ..options })?;
        for layers in 0..=if ranks == gpus { share.expert_bytes.len() } else { 0 } {
            let (on_host, weights) =
                (share.bytes_of_experts(layers), share.weight_bytes - share.bytes_of_experts(layers));
            let tokens = CachePlan::tokens_within(&[share.footprint], room_beside(weights, memory), cpu.as_ref());
            if tokens < LEAST_TOKENS.min(share.context_length) {
                continue;
            }
            match (gpus / ranks, layers) {
                (1, 0) => writeln!(stdout(), "{heading}: --tensor-parallel {ranks}")?,
                (replicas, 0) => {
                    writeln!(stdout(), "{heading}: {replicas} replicas, each with --tensor-parallel {ranks}")?
                }
                _ => writeln!(
                    stdout(),
                    "{heading}: --tensor-parallel {ranks} --host-experts {layers}, with {} of the host's memory",
                    size(on_host as usize * ranks)
                )?,
            }
            writeln!(stdout(), "Each GPU: {} of weights, and room to cache {tokens} tokens", size(weights as usize))?;
            return Ok(());
        }
    }
    writeln!(stdout(), "{heading}: it doesn't fit with a useful cache, even with any experts on the host")?;
    Ok(())
}

fn room_beside(weight_bytes: u64, memory: u64) -> u64 {
    (memory - memory / WORKING_SHARE).saturating_sub(weight_bytes)
}

fn size(bytes: usize) -> impl std::fmt::Display {
    ByteSize(bytes as u64).display().si()
}
