//! A running request: the engine's outputs become its events, and its bill is settled before the last of them.

mod rounds;

use std::sync::Arc;
use std::time::Instant;

use tallow_chat::{Answer, Error, ErrorKind, Event, Finish, Result, Usage, WebSearch};
use tallow_engine::{Generation, Output, Progress};
use tallow_ledger::{Outcome, Tokens};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tracing::Instrument;

use crate::bill::Bill;
use crate::conversations::Keeper;
use crate::metrics::{Meters, Stopwatch};
use crate::prepare::from_engine;
use crate::research::Research;
use crate::{Phase, Share, shutting_down};

/// The most events handed over at once.
const BATCH: usize = 256;

/// A place in the account's queue, and one in the server's.
pub type Places = [OwnedSemaphorePermit; 2];

/// A running request's events. Dropping it stops the generation.
pub struct Events {
    pub prompt_tokens: usize,
    /// Holds one answer at most, so a slow client delays only itself, and frees its pages on time.
    receiver: mpsc::UnboundedReceiver<Event>,
    ended: bool,
    _places: Arc<Places>,
}

impl Events {
    /// Waits for an event, and returns all that are ready. `None` only after the last. Safe to cancel.
    pub async fn next(&mut self) -> Option<Vec<Event>> {
        if self.ended {
            return None;
        }
        let mut events = Vec::new();
        if self.receiver.recv_many(&mut events, BATCH).await == 0 {
            events.push(Event::Failed(Error::internal("the generation broke off")));
        }
        self.ended = events.last().is_some_and(Event::is_last);
        Some(events)
    }
}

pub struct Run {
    /// The round under way. Only a search leads to another.
    pub generation: Generation,
    pub answer: Answer,
    /// The rounds before it, and all searches.
    pub earlier: Usage,
    pub bill: Bill,
    pub research: Option<Research>,
    pub keeper: Option<Keeper>,
    pub meters: Arc<Meters>,
    /// Before its attachments were read and its prompt made.
    pub arrival: Instant,
    pub _images: Option<Share>,
}

type Sender = mpsc::UnboundedSender<Event>;

impl Run {
    pub fn spawn(self, places: Places, phase: watch::Receiver<Phase>) -> Events {
        let ((sender, receiver), places) = (mpsc::unbounded_channel(), Arc::new(places));
        let events = Events {
            prompt_tokens: self.answer.usage.prompt_tokens,
            receiver,
            ended: false,
            _places: Arc::clone(&places),
        };
        let run = async move {
            self.complete(&sender, phase).await;
            drop(places);
        };
        tokio::spawn(run.in_current_span());
        events
    }

    async fn complete(mut self, sender: &Sender, mut phase: watch::Receiver<Phase>) {
        let last = tokio::select! {
            last = self.relay(sender) => Some(last.unwrap_or_else(Event::Failed)),
            Ok(_) = phase.wait_for(|&phase| phase == Phase::CutOff) => Some(Event::Failed(shutting_down())),
            () = sender.closed() => None,
        };
        let outcome = match &last {
            // One whose balance ran out between rounds pays for those that it had.
            None | Some(Event::Failed(Error { kind: ErrorKind::Quota, .. })) => Outcome::Abandoned,
            Some(Event::Failed(Error { kind: ErrorKind::Misfit, .. })) => Outcome::Misfit,
            Some(Event::Failed(Error { kind: ErrorKind::Internal, message })) => {
                tracing::error!(cause = message, "a generation broke off");
                Outcome::Failed
            }
            Some(Event::Failed(_)) => Outcome::Failed,
            Some(_) => Outcome::Finished,
        };
        let tokens = self.tokens();
        drop(self.generation);

        let settled = self.bill.settle(outcome, tokens).await;
        self.meters.count(if settled.is_ok() { outcome } else { Outcome::Failed }, tokens);
        if let Some(last) = settled.err().map(Event::Failed).or(last) {
            self.keeper.iter_mut().for_each(|keeper| keeper.record(&last));
            drop(sender.send(last));
        }
    }

    /// Sends every event but the last, and returns that.
    async fn relay(&mut self, sender: &Sender) -> Result<Event> {
        let meters = Arc::clone(&self.meters);
        let mut stopwatch = meters.watch(self.arrival);
        self.generation.begun().await;
        stopwatch.leave_queue();
        let reason = loop {
            let reason = self.round(sender, &mut stopwatch).await?;
            if reason != Finish::ToolCalls || self.research.as_ref().is_none_or(|research| research.awaits_client) {
                break reason;
            }
            if !self.begin_round(sender).await? {
                break Finish::Length;
            }
            stopwatch.pause();
        };
        let last = Event::Finished { reason, usage: self.earlier + self.answer.usage };
        self.cite_before(&last, sender);
        Ok(last)
    }

    async fn round(&mut self, sender: &Sender, stopwatch: &mut Stopwatch<'_>) -> Result<Finish> {
        while let Some(output) = self.generation.recv().await {
            stopwatch.token();
            for event in self.read(output.map_err(from_engine)?) {
                match event {
                    Event::Finished { reason, .. } => return Ok(reason),
                    Event::Failed(error) => return Err(error),
                    Event::ToolCall(call)
                        if let Some(research) = &mut self.research
                            && let Some(query) = WebSearch::query_of(&call) =>
                    {
                        research.asked.push((call.id, query));
                    }
                    event => self.send(event, sender),
                }
            }
        }
        Err(Error::internal("the engine has stopped"))
    }

    fn send(&mut self, event: Event, sender: &Sender) {
        self.cite_before(&event, sender);
        self.keeper.iter_mut().for_each(|keeper| keeper.record(&event));
        // A closed channel is the other arm's to notice.
        drop(sender.send(event));
    }

    fn read(&mut self, output: Output) -> Vec<Event> {
        self.answer.usage.cached_tokens = output.cached_tokens;
        let end = output.finish.map(|finish| match finish {
            tallow_engine::Finish::StopToken => Finish::EndOfTurn,
            tallow_engine::Finish::Length => Finish::Length,
        });
        let scores = output.sample.logprobs.map(|logprobs| (logprobs.chosen, logprobs.top));
        let may_block =
            self.answer.may_validate(end.is_some()) && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        let push = || self.answer.push(output.sample.token, scores, end);
        if may_block { tokio::task::block_in_place(push) } else { push() }
    }

    /// What the reply reports, or else as much of the prompt as was read.
    fn tokens(&self) -> Tokens {
        let usage = self.answer.usage;
        let Progress { reached, cached } = match usage.completion_tokens {
            0 => self.generation.progress(),
            _ => Progress { reached: usage.prompt_tokens, cached: usage.cached_tokens },
        };
        Tokens {
            prompt_tokens: (self.earlier.prompt_tokens + reached) as i64,
            cached_tokens: (self.earlier.cached_tokens + cached) as i64,
            completion_tokens: (self.earlier.completion_tokens + usage.completion_tokens) as i64,
        }
    }
}
