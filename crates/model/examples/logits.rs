//! Writes a checkpoint's logits at every position of some prompts, for `scripts/parity`.

use std::collections::HashMap;
use std::path::PathBuf;

use candle_core::Tensor;
use clap::Parser;
use tallow_kernels::{Batch, Bits, Capacity, Device, PAGE_TOKENS, Place};
use tallow_model::{LoadOptions, State};

/// Rows in a step, so that prompts are chunked as they are when served.
const CHUNK: usize = 200;

#[derive(Parser)]
struct Arguments {
    checkpoint: PathBuf,
    /// A JSON list of lists of token ids.
    prompts: PathBuf,
    /// A safetensors file to write, with tensors named "0", "1" and so on.
    output: PathBuf,
    #[arg(long, default_value = "cpu")]
    device: Device,
    #[arg(long)]
    quantize: Option<Bits>,
    #[arg(long)]
    float_vocabulary: bool,
}

fn main() -> anyhow::Result<()> {
    let Arguments { checkpoint, prompts, output, device, quantize, float_vocabulary } = Arguments::parse();
    let backend = device.open(std::thread::available_parallelism()?.get())?;
    let model = tallow_model::load(
        &checkpoint,
        backend.as_ref(),
        LoadOptions { quantize, float_vocabulary, ..Default::default() },
    )?;

    let mut results = HashMap::new();
    for (index, prompt) in tallow_model::read_json::<Vec<Vec<u32>>>(&prompts)?.iter().enumerate() {
        let pages = prompt.len().div_ceil(PAGE_TOKENS);
        let mut state =
            State::new(backend.as_ref(), &model.layer_states(), Capacity { slots: 1, ..Capacity::of_each(pages) })?;
        let mut logits = Vec::new();
        for (step, tokens) in prompt.chunks(CHUNK).enumerate() {
            let mut batch = Batch::default();
            batch.push(tokens, step * CHUNK, Place::fixed(0..pages as u32, 0), tokens.len());
            logits.push(model.forward(&batch, &mut state)?.to_tensor()?);
        }
        results.insert(index.to_string(), Tensor::cat(&logits, 0)?);
    }
    Ok(candle_core::safetensors::save(&results, output)?)
}
