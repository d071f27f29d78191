//! One job in the step loop: how its tokens are chosen, when it ends, and where its outputs go.

use std::collections::VecDeque;

use tallow_sampler::{Request, Sampler};
use tallow_scheduler::{Progress, Readiness};
use tokio::sync::{mpsc, watch};

use crate::embeddings::Embeddings;
use crate::speculation::Notes;
use crate::{CacheScope, Constraint, Error, Finish, Guidance, Job, Mask, Output, Sample};

/// How far a sequence may run ahead of its reader before it sits steps out.
const UNREAD_TOKENS: usize = 64;

pub struct Outputs {
    /// Has room for a whole answer, so sending fails only if the reader has left.
    pub sender: mpsc::Sender<Result<Output, Error>>,
    pub progress: watch::Sender<Progress>,
}

pub struct Sequence {
    pub scope: CacheScope,
    pub notes: Notes,
    pub embeddings: Embeddings,
    sampler: Sampler,
    prompt_tokens: usize,
    pub tokens_left: usize,
    stop_tokens: Vec<u32>,
    ignore_stop_tokens: bool,
    outputs: Outputs,
    steering: Steering,
    forced: VecDeque<u32>,
    /// The most forced tokens that were sent at once and may be unread. They are no sign of a slow reader.
    burst: usize,
    mask: Option<Mask>,
    pub is_finished: bool,
}

enum Steering {
    None,
    Here(Box<dyn Constraint>),
    /// The constraint is working out what comes next.
    Away,
}

impl Sequence {
    /// Returns the prompt, which is the scheduler's to keep.
    pub fn new(job: Job, outputs: Outputs) -> (Self, Vec<u32>) {
        let sequence = Self {
            scope: job.scope,
            notes: Notes::new(job.prompt.clone()),
            embeddings: Embeddings::new(job.embeddings),
            sampler: Sampler::new(job.sampling),
            prompt_tokens: job.prompt.len(),
            tokens_left: job.max_tokens,
            stop_tokens: job.stop_tokens,
            ignore_stop_tokens: job.ignore_stop_tokens,
            outputs,
            steering: job.constraint.map_or(Steering::None, Steering::Here),
            forced: VecDeque::new(),
            burst: 0,
            mask: None,
            is_finished: false,
        };
        (sequence, job.prompt)
    }

    pub fn is_abandoned(&self) -> bool {
        self.outputs.sender.is_closed()
    }

    fn unread(&self) -> usize {
        self.outputs.sender.max_capacity() - self.outputs.sender.capacity()
    }

    pub fn readiness(&self) -> Readiness {
        match self.steering {
            _ if self.unread() >= UNREAD_TOKENS + self.burst => Readiness::Stalled,
            Steering::Away => Readiness::Soon,
            _ => Readiness::Ready,
        }
    }

    pub fn report(&self, Progress { reached, cached }: Progress) {
        self.outputs.progress.send_replace(Progress { reached: reached.min(self.prompt_tokens), cached });
    }

    pub fn cached_tokens(&self) -> usize {
        self.outputs.progress.borrow().cached
    }

    /// Whether somebody is waiting for its next token, having had one.
    pub fn is_streaming(&self) -> bool {
        self.notes.text.tokens.len() > self.prompt_tokens && self.readiness() != Readiness::Stalled
    }

    /// Adds a draft model's next guess, if it has one. Only the first can heed the mask.
    pub fn guess(&mut self, logits: &[f32]) -> bool {
        let ahead = self.notes.modelled.tokens().len();
        let guess = self.sampler.guess(logits, self.mask.as_ref().filter(|_| ahead == 0), ahead);
        guess.map(|guess| self.notes.modelled.push(guess.token, guess.margin)).is_some()
    }

    /// Hands out the constraint, if there is one. The sequence is not ready until [`Self::follow`] brings it back.
    pub fn lend_constraint(&mut self) -> Option<Box<dyn Constraint>> {
        let Steering::Here(constraint) = std::mem::replace(&mut self.steering, Steering::Away) else {
            self.steering = Steering::None;
            return None;
        };
        Some(constraint)
    }

    /// Returns the forced tokens that were sent at once. Those that need log probabilities take a step each instead.
    pub fn follow(&mut self, constraint: Box<dyn Constraint>, Guidance { forced, mask }: Guidance) -> Vec<u32> {
        self.steering = if constraint.is_done() { Steering::None } else { Steering::Here(constraint) };
        (self.forced, self.mask) = (forced.into(), mask);
        let mut sent = Vec::new();
        while !self.is_finished
            && !self.sampler.needs_logits()
            && let Some(token) = self.forced.pop_front()
        {
            let sample = self.sampler.impose(token, None);
            self.send(sample, false);
            sent.push(token);
        }
        self.burst = self.burst.max(sent.len()).min(self.unread());
        sent
    }

    /// Sends the next token. Returns it, and whether it was sampled and so is news to the constraint.
    pub fn advance(&mut self, logits: &[f32]) -> Result<(u32, bool), Error> {
        let (sample, was_sampled) = match self.forced.pop_front() {
            Some(token) => (self.sampler.impose(token, Some(logits)), false),
            None => (self.sampler.sample(logits, self.mask.as_ref()).map_err(Error::failed)?, true),
        };
        Ok(self.deliver(sample, was_sampled))
    }

    /// The first half of [`Self::advance`], for a device that samples.
    pub fn request(&self) -> Request {
        self.sampler.request(self.forced.front().copied(), self.mask.as_ref())
    }

    /// The second half.
    pub fn accept(&mut self, sample: Sample) -> (u32, bool) {
        self.sampler.impose(sample.token, None);
        let was_sampled = self.forced.pop_front().is_none();
        self.deliver(sample, was_sampled)
    }

    pub fn is_steered(&self) -> bool {
        !matches!(self.steering, Steering::None)
    }

    pub fn is_on_last_token(&self) -> bool {
        self.tokens_left == 1
    }

    fn deliver(&mut self, sample: Sample, was_sampled: bool) -> (u32, bool) {
        let token = sample.token;
        self.send(sample, was_sampled && self.mask.is_none());
        (token, was_sampled)
    }

    fn send(&mut self, sample: Sample, was_free: bool) {
        self.tokens_left -= 1;
        let stops = self.stop_tokens.contains(&sample.token) && !(was_free && self.ignore_stop_tokens);
        let finish = stops.then_some(Finish::StopToken).or((self.tokens_left == 0).then_some(Finish::Length));
        self.is_finished = finish.is_some();
        self.notes.text.tokens.push(sample.token);
        drop(self.outputs.sender.try_send(Ok(Output { sample, cached_tokens: self.cached_tokens(), finish })));
    }

    pub fn fail(self, error: Error) {
        drop(self.outputs.sender.try_send(Err(error)));
    }
}
