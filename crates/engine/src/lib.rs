//! Runs a model for many callers at once, on a thread of its own: token ids in, token ids out.
//!
//! ```no_run
//! use tallow_engine::{CacheScope, Engine, Job};
//! use tallow_kernels::Device;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let backend = Device::default().open(8)?;
//! let model = tallow_model::load("checkpoint".as_ref(), backend.as_ref(), Default::default())?;
//! let engine = Engine::start(model, backend.as_ref(), 32_768)?;
//! let job = Job { max_tokens: 100, ..Job::new(CacheScope::for_account("me"), vec![1, 4093, 198]) };
//! for output in engine.submit(job)? {
//!     println!("{}", output?.sample.token);
//! }
//! # Ok(()) }
//! ```

mod budget;
mod embeddings;
mod guides;
mod job;
mod pace;
mod rehearsal;
mod runner;
mod sequence;
mod speculation;
mod step_loop;
mod tally;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

pub use budget::CachePlan;
pub use embeddings::Embedding;
pub use job::{Error, Finish, Generation, Job, Output};
pub use rehearsal::rehearse;
use runner::Runner;
use sequence::Outputs;
use speculation::Speculator;
pub use speculation::{Glossary, LONGEST_DRAFT, Speculation};
use step_loop::StepLoop;
use tallow_kernels::{Backend, PAGE_TOKENS};
use tallow_model::{Footprint, Model};
pub use tallow_sampler::{Constraint, Guidance, Logprobs, Mask, Sample, Settings};
pub use tallow_scheduler::{CacheScope, Progress};
pub use tally::DraftTally;

/// Dropping it lets the generations in progress finish, and then ends the thread.
pub struct Engine {
    inbox: mpsc::Sender<step_loop::Submission>,
    thread: std::thread::JoinHandle<()>,
    vocab_size: usize,
    context_length: usize,
    drafts: Arc<DraftTally>,
    cache_usage: Arc<AtomicU64>,
}

impl Engine {
    /// `cache_tokens` is what the [`CachePlan`] is made for. On a CPU, the cache takes memory only as it is used.
    pub fn start(model: Box<dyn Model>, backend: &dyn Backend, cache_tokens: usize) -> Result<Self, Error> {
        Self::start_with(model, backend, cache_tokens, Speculation::default())
    }

    pub fn start_with(
        model: Box<dyn Model>,
        backend: &dyn Backend,
        cache_tokens: usize,
        speculation: Speculation,
    ) -> Result<Self, Error> {
        if cache_tokens < PAGE_TOKENS {
            return Err(Error::Invalid(format!("the KV cache must hold at least {PAGE_TOKENS} tokens")));
        }
        let plan = CachePlan::new(Footprint::of(&model.layer_states()), cache_tokens, backend);
        let (vocab_size, context_length) = (model.vocab_size(), model.context_length().min(plan.limits.pool_tokens()));
        let speculator = Speculator::new(speculation, vocab_size, backend)?;
        let step_loop = StepLoop::new(Runner::new(model, backend, plan.capacity())?, plan.limits, speculator)?;
        let ((inbox, submissions), drafts) = (mpsc::channel(), Arc::clone(&step_loop.drafts));
        let cache_usage = Arc::clone(&step_loop.cache_usage);
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || step_loop.run(&submissions))
            .map_err(Error::failed)?;
        Ok(Self { inbox, thread, vocab_size, context_length, drafts, cache_usage })
    }

    pub fn drafts(&self) -> &DraftTally {
        &self.drafts
    }

    /// The share of the cache that running sequences hold, from 0 to 1.
    pub fn cache_usage(&self) -> f64 {
        f64::from_bits(self.cache_usage.load(Ordering::Relaxed))
    }

    /// False only after a bug or a fault of the device has ended the thread.
    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The most tokens that a prompt and its answer can have together: the model's limit, or the pool's.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// How many tokens can follow a prompt of this length.
    pub fn room_after(&self, prompt_tokens: usize) -> Result<usize, Error> {
        let room = self.context_length.checked_sub(prompt_tokens).filter(|&room| room > 0);
        room.ok_or(Error::PromptTooLong { tokens: prompt_tokens, maximum: self.context_length - 1 })
    }

    /// Queues a job. Its `max_tokens` is lowered to what the context has left.
    pub fn submit(&self, mut job: Job) -> Result<Generation, Error> {
        job.max_tokens = job.max_tokens.min(self.room_after(job.prompt.len())?);
        if job.prompt.is_empty() || job.max_tokens == 0 {
            return Err(Error::Invalid("a job needs a prompt, and room for one token".into()));
        }
        if let Some(token) = job.prompt.iter().find(|&&token| token as usize >= self.vocab_size) {
            return Err(Error::Invalid(format!("token {token} is outside the model's {} tokens", self.vocab_size)));
        }
        let ends = job.embeddings.iter().flat_map(|embedding| &embedding.runs).flat_map(|run| [run.start, run.end]);
        if !ends.chain([job.prompt.len()]).is_sorted() {
            return Err(Error::Invalid("embeddings must lie in order, within the prompt".into()));
        }
        let (sender, outputs) = tokio::sync::mpsc::channel(job.max_tokens);
        let (reporter, progress) = tokio::sync::watch::channel(Progress::default());
        self.inbox
            .send((job, Outputs { sender, progress: reporter }))
            .map_err(|_| Error::failed("the engine has stopped"))?;
        Ok(Generation { outputs, progress })
    }
}
