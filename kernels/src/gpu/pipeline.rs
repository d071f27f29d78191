//! Ends a step with sampling, and brings back its tokens.

use std::sync::{Mutex, MutexGuard};

use candle_core::{Result, bail};
use tallow_sampler::{Error, Logprobs, Request, Sample};

use super::abi::{self, Change, Draw, NOT_FINITE, NOTHING_ALLOWED, SAMPLE};
use super::memory::Buffer;
use super::{Gpu, lock};
use crate::{Accelerator, Drawn, Pipeline, Rows, Turn};

/// As many as any API can ask for.
const MOST_TOP_LOGPROBS: usize = 20;

/// The token and then the likeliest ones, each with the bits of its log probability.
type Results = [[u32; 2]; 1 + MOST_TOP_LOGPROBS];

pub struct Steps {
    results: Buffer,
    /// How many log probabilities each request of the running step wants.
    running: Mutex<Vec<Option<usize>>>,
    gpu: Gpu,
}

struct OwnTurn<'a> {
    steps: &'a Steps,
    _others_wait: MutexGuard<'a, ()>,
}

impl Steps {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let results = gpu.0.memory.allocate(gpu.step_tokens() * size_of::<Results>())?;
        Ok(Self { results, running: Mutex::default(), gpu: gpu.clone() })
    }

    fn sample(&self, logits: &Rows, requests: &[Request]) -> Result<Vec<Option<usize>>> {
        let (gpu, vocab_size) = (&self.gpu, logits.width());
        if requests.len() > gpu.step_tokens() {
            bail!("a step can choose at most {} tokens", gpu.step_tokens());
        }
        let draws = requests.iter().map(|request| self.draw(request, vocab_size)).collect::<Result<Vec<_>>>()?;
        if !draws.is_empty() {
            let scores = gpu.rows(draws.len(), vocab_size)?;
            let args = abi::Sample {
                logits: gpu.view(logits, draws.len(), vocab_size)?,
                draws: gpu.stage(&draws)?.address,
                scores: scores.target()?,
                results: self.results.address,
                row_results: 1 + MOST_TOP_LOGPROBS,
            };
            gpu.launch(SAMPLE, [scores.capacity, 1, 1], args)?;
        }
        Ok(draws.iter().map(|draw| draw.wants_logprobs.then_some(draw.top_logprobs)).collect())
    }

    fn draw(&self, request: &Request, vocab_size: usize) -> Result<Draw> {
        let (gpu, mask) = (&self.gpu, request.mask.as_ref().map(|mask| &mask.0));
        let changes = request.changes.range(..vocab_size as u32);
        Ok(Draw {
            is_imposed: request.imposed.is_some(),
            imposed: request.imposed.unwrap_or(0) as usize,
            change_count: changes.clone().count(),
            changes: gpu.stage_loose(changes.map(|(&token, &amount)| Change { token: token as usize, amount }))?,
            mask: mask.map(|words| gpu.stage_loose_words(words)).transpose()?.unwrap_or_default(),
            mask_words: mask.map_or(0, |words| words.len()),
            temperature: request.temperature,
            top_k: request.top_k.filter(|&k| k < vocab_size).unwrap_or(0),
            top_p: request.top_p,
            min_p: request.min_p,
            keys: gpu.stage_loose_words(&request.noise.keys)?,
            wants_logprobs: request.logprobs.is_some(),
            top_logprobs: request.logprobs.unwrap_or(0).min(MOST_TOP_LOGPROBS).min(vocab_size),
        })
    }
}

impl Pipeline for Steps {
    fn begin(&self) -> Box<dyn Turn + '_> {
        Box::new(OwnTurn { steps: self, _others_wait: lock(&self.gpu.0.turn) })
    }

    fn wait(&self) -> Result<Vec<Drawn>> {
        let wanted = std::mem::take(&mut *lock(&self.running));
        self.gpu.settle()?;
        // Even a step that chooses nothing is waited for, to learn whether it failed.
        let mut results = vec![Results::default(); wanted.len().max(1)];
        self.gpu.0.memory.driver.download(self.results.address, bytemuck::cast_slice_mut(&mut results))?;
        let read = |([[token, chosen], top @ ..], wanted): (Results, Option<usize>)| match token as usize {
            NOT_FINITE => Err(Error::NotFinite),
            NOTHING_ALLOWED => Err(Error::NothingAllowed),
            _ => {
                let top = |count| top[..count].iter().map(|&[token, bits]| (token, f32::from_bits(bits))).collect();
                Ok(Sample {
                    token,
                    logprobs: wanted.map(|count| Logprobs { chosen: f32::from_bits(chosen), top: top(count) }),
                })
            }
        };
        Ok(results.into_iter().zip(wanted).map(read).collect())
    }
}

impl Turn for OwnTurn<'_> {
    fn submit(self: Box<Self>, logits: &Rows, requests: &[Request], late_tokens: &[u32]) -> Result<()> {
        *lock(&self.steps.running) = self.steps.sample(logits, requests)?;
        self.steps.gpu.flush(late_tokens)
    }

    fn rehearse(self: Box<Self>, logits: &Rows) -> Result<()> {
        self.steps.sample(logits, &vec![Request::default(); logits.count()]).map(drop)
    }
}

impl Drop for OwnTurn<'_> {
    fn drop(&mut self) {
        self.steps.gpu.discard();
    }
}
