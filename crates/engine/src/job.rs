//! What goes into the engine, and what comes out.

use tokio::sync::{mpsc, watch};

use crate::{CacheScope, Constraint, Embedding, Progress, Sample, Settings};

pub struct Job {
    pub scope: CacheScope,
    pub prompt: Vec<u32>,
    pub embeddings: Vec<Embedding>,
    pub max_tokens: usize,
    /// Tokens that end the answer. The one that does is its last output.
    pub stop_tokens: Vec<u32>,
    /// Goes on past a stop token, unless it came under the constraint.
    pub ignore_stop_tokens: bool,
    pub sampling: Settings,
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Job {
    /// A job that samples from the model's own distribution until the context is full.
    pub fn new(scope: CacheScope, prompt: Vec<u32>) -> Self {
        Self {
            scope,
            prompt,
            embeddings: Vec::new(),
            max_tokens: usize::MAX,
            stop_tokens: Vec::new(),
            ignore_stop_tokens: false,
            sampling: Settings::default(),
            constraint: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Output {
    pub sample: Sample,
    /// The prompt tokens that were not computed for this job.
    pub cached_tokens: usize,
    /// Set on the last output.
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    Length,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("prompt is too long: {tokens} tokens > {maximum} maximum")]
    PromptTooLong { tokens: usize, maximum: usize },
    #[error("{0}")]
    Invalid(String),
    /// The job's constraint could not go on.
    #[error("{0}")]
    Constraint(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

/// A job's outputs, which end with a finish or an error. Dropping it cancels the job within a step.
///
/// Await [`Self::recv`] in async code; elsewhere it is an iterator.
pub struct Generation {
    pub(crate) outputs: mpsc::Receiver<Result<Output, Error>>,
    pub(crate) progress: watch::Receiver<Progress>,
}

impl Generation {
    pub async fn recv(&mut self) -> Option<Result<Output, Error>> {
        self.outputs.recv().await
    }

    /// Waits until the job has left the queue, or has ended there.
    pub async fn begun(&mut self) {
        drop(self.progress.wait_for(|progress| progress.reached > 0).await);
    }

    /// How much of the prompt has been read, the step under way included.
    pub fn progress(&self) -> Progress {
        *self.progress.borrow()
    }
}

impl Iterator for Generation {
    type Item = Result<Output, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.outputs.blocking_recv()
    }
}
