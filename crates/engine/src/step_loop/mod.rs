//! Schedule, compute, sample, deliver. It never waits on a caller.

mod ahead;
mod on_host;

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tallow_kernels::{Batch, PageTable, Place};
use tallow_scheduler::{Limits, Next, Plan, Scheduler, SequenceId};

use self::ahead::Running;
use crate::guides::Guides;
use crate::pace::Pace;
use crate::runner::Runner;
use crate::sequence::{Outputs, Sequence};
use crate::speculation::Speculator;
use crate::{DraftTally, Error, Job};

/// How often to look again when every sequence is waiting for its reader, its constraint or an image.
const IDLE_POLL: Duration = Duration::from_micros(500);

pub type Submission = (Job, Outputs);

pub struct StepLoop {
    runner: Runner,
    scheduler: Scheduler,
    guides: Guides,
    speculator: Speculator,
    pub drafts: Arc<DraftTally>,
    /// The bits of [`Scheduler::cache_usage`], for other threads.
    pub cache_usage: Arc<AtomicU64>,
    pace: Pace,
    sequences: HashMap<SequenceId, Sequence>,
    running: Option<Running>,
    /// After a fault, a GPU refuses all work until the process ends.
    is_broken: bool,
}

impl StepLoop {
    pub fn new(runner: Runner, limits: Limits, speculator: Speculator) -> Result<Self, Error> {
        let (scheduler, guides) = (Scheduler::new(limits), Guides::new()?);
        let (drafts, cache_usage, pace, sequences, running, is_broken) = Default::default();
        Ok(Self { runner, scheduler, guides, speculator, drafts, cache_usage, pace, sequences, running, is_broken })
    }

    pub fn run(mut self, inbox: &Receiver<Submission>) {
        while !self.is_broken {
            self.cache_usage.store(self.scheduler.cache_usage().to_bits(), Relaxed);
            if self.sequences.is_empty() && self.running.is_none() {
                debug_assert_eq!(self.scheduler.audit(), Ok(()));
                let Ok(submission) = inbox.recv() else { return };
                self.add(submission);
            }
            inbox.try_iter().for_each(|submission| self.add(submission));
            self.follow_guides();
            self.check_sequences();
            self.gather_embeddings();
            let is_paced = self.runner.pipeline.is_none() && self.sequences.values().any(Sequence::is_streaming);
            self.scheduler.limit_prompt_tokens(if is_paced { self.pace.tokens } else { usize::MAX });
            let plan = self.scheduler.schedule();
            if plan.chunks.is_empty() {
                if self.running.is_some() {
                    self.attempt(Vec::new(), |this| this.finish_running().map(drop));
                } else if !self.sequences.is_empty() {
                    std::thread::sleep(IDLE_POLL);
                }
                continue;
            }
            self.attempt(plan.chunks.iter().map(|chunk| chunk.sequence).collect(), |this| this.step(plan));
        }
    }

    /// If `work` fails, so do `members`, and those of a step that was still running.
    fn attempt(&mut self, mut members: Vec<SequenceId>, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::failed("the model panicked"))) {
            members.extend(self.running.take().into_iter().flat_map(|running| running.sampling));
            tracing::error!(%error, requests = members.len(), "a step failed");
            members.into_iter().for_each(|id| self.fail(id, error.clone()));
            self.scheduler.discard_step();
            self.is_broken = self.runner.pipeline.as_ref().is_some_and(|pipeline| pipeline.wait().is_err());
        }
    }

    fn add(&mut self, (job, outputs): Submission) {
        let scope = job.scope;
        let (mut sequence, prompt) = Sequence::new(job, outputs);
        let Ok(id) = self.scheduler.add_marked(scope, prompt, sequence.embeddings.marks()) else {
            return sequence.fail(Error::failed("the prompt doesn't fit the KV cache"));
        };
        if let Some(constraint) = sequence.lend_constraint() {
            self.guides.ask(id, constraint, None);
        }
        self.sequences.insert(id, sequence);
    }

    fn follow_guides(&mut self) {
        let vocab_size = self.runner.model.vocab_size();
        for (id, outcome) in self.guides.collect() {
            match (outcome, self.sequences.get_mut(&id)) {
                // It would fail the step, and so everyone in it.
                (Ok((_, guidance)), _) if guidance.forced.iter().any(|&token| token as usize >= vocab_size) => {
                    self.fail(id, Error::Constraint("it takes a token that the model doesn't have".into()));
                }
                (Ok((constraint, guidance)), Some(sequence)) => {
                    let forced = sequence.follow(constraint, guidance);
                    if !sequence.is_finished {
                        self.scheduler.extend(id, &forced);
                    }
                }
                (Ok(_), None) => {}
                (Err(error), _) => self.fail(id, error),
            }
        }
    }

    /// Drops the sequences that are over or that nobody is reading, and holds back those that must wait.
    fn check_sequences(&mut self) {
        self.sequences.retain(|&id, sequence| {
            let is_over = sequence.is_finished || sequence.is_abandoned();
            if is_over {
                self.speculator.remember(sequence);
                self.scheduler.remove(id);
            } else {
                self.scheduler.set_readiness(id, sequence.readiness());
            }
            !is_over
        });
    }

    fn gather_embeddings(&mut self) {
        let mut failures = Vec::new();
        for (&id, sequence) in self.sequences.iter_mut().filter(|(_, sequence)| !sequence.embeddings.is_empty()) {
            match sequence.embeddings.gather(self.scheduler.position(id)) {
                Ok(floor) => self.scheduler.set_floor(id, floor),
                Err(error) => failures.push((id, error)),
            }
        }
        failures.into_iter().for_each(|(id, error)| self.fail(id, error));
    }

    fn step(&mut self, mut plan: Plan) -> Result<(), Error> {
        let (planned, rows, sampling) = (Instant::now(), plan.tokens(), HashSet::<_>::from_iter(plan.sampling()));
        let members = self.sequences.iter_mut().filter(|(id, _)| sampling.contains(id));
        let mut members: Vec<_> = members.map(|(&id, sequence)| (id, sequence)).collect();
        let wants_drafts = self.speculator.consider(&mut members, rows);
        // A constraint must see a token before it can say what follows, and so must a draft.
        let must_wait = wants_drafts || members.iter().any(|(_, sequence)| sequence.is_steered());
        // While a step is running there is no telling what a draft should follow.
        let can_draft = wants_drafts && self.running.is_none();
        if can_draft {
            for (id, tokens) in self.speculator.draft(&mut members, rows) {
                self.scheduler.draft(&mut plan, id, &tokens);
            }
        }
        match self.runner.pipeline.clone() {
            Some(pipeline) if !can_draft => {
                self.start_on_device(pipeline, plan, must_wait)?;
                self.speculator.record_plain(planned.elapsed().as_secs_f32(), wants_drafts);
                Ok(())
            }
            _ => self.run_on_host(plan, planned),
        }
    }

    fn batch(&self, plan: Plan) -> Result<Batch, Error> {
        let mut batch = Batch::default();
        for chunk in plan.chunks {
            let (logits, progress) = (chunk.logits(), self.scheduler.progress(chunk.sequence));
            if let Some(sequence) = self.sequences.get(&chunk.sequence) {
                sequence.report(progress);
                sequence
                    .embeddings
                    .fill(chunk.start..chunk.start + chunk.tokens.len(), &mut batch)
                    .map_err(Error::failed)?;
            }
            let place = Place {
                pages: PageTable { skipped: 0, ids: chunk.pages },
                window_pages: PageTable { skipped: chunk.skipped_window_pages, ids: chunk.window_pages },
                slot_before: chunk.slot_before,
                slot_after: chunk.slot_after,
            };
            batch.push(&chunk.tokens, chunk.start, place, logits);
        }
        Ok(batch)
    }

    fn settle(&mut self, id: SequenceId, outcome: Result<(u32, bool), Error>) -> Next {
        match (outcome, self.sequences.get_mut(&id)) {
            (Ok((token, was_sampled)), Some(sequence)) if !sequence.is_finished => {
                if was_sampled && let Some(constraint) = sequence.lend_constraint() {
                    self.guides.ask(id, constraint, Some(token));
                }
                return Next::Token(token);
            }
            (Ok(_), _) => self.sequences.remove(&id).iter().for_each(|sequence| self.speculator.remember(sequence)),
            (Err(error), _) => self.sequences.remove(&id).into_iter().for_each(|sequence| sequence.fail(error.clone())),
        }
        Next::Finished
    }

    fn fail(&mut self, id: SequenceId, error: Error) {
        self.scheduler.remove(id);
        if let Some(sequence) = self.sequences.remove(&id) {
            sequence.fail(error);
        }
    }
}
