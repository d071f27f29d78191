//! Steps on a device that samples by itself. Each is planned, and its operations queued, while the one before runs.

use std::sync::Arc;

use tallow_kernels::{LATE_TOKENS, Pipeline};
use tallow_scheduler::{Next, Plan, SequenceId};

use super::StepLoop;
use crate::Error;
use crate::sequence::Sequence;

/// A step whose tokens have yet to be fetched.
pub struct Running {
    pipeline: Arc<dyn Pipeline>,
    /// The sequence of each row of logits.
    pub sampling: Vec<SequenceId>,
}

impl StepLoop {
    /// With `must_wait`, the step's tokens are known before the next is planned.
    pub(super) fn start_on_device(
        &mut self,
        pipeline: Arc<dyn Pipeline>,
        plan: Plan,
        must_wait: bool,
    ) -> Result<(), Error> {
        let (sampling, batch, turn) = (Vec::from_iter(plan.sampling()), self.batch(plan)?, pipeline.begin());
        let logits = self.runner.model.forward(&batch, &mut self.runner.state).map_err(Error::failed)?;
        let late_tokens = self.finish_running()?;
        // A sequence that has just ended leaves a row whose token nobody wants.
        let members: Vec<_> = sampling.iter().map(|id| self.sequences.get(id)).collect();
        let requests: Vec<_> = members.iter().map(|member| member.map(Sequence::request).unwrap_or_default()).collect();
        turn.submit(&logits, &requests, &late_tokens).map_err(Error::failed)?;

        let next = |(member, stand_in): (&Option<&Sequence>, u32)| match member {
            Some(sequence) if !sequence.is_on_last_token() => Next::Pending(stand_in),
            _ => Next::Finished,
        };
        self.scheduler.commit(sampling.iter().copied().zip(members.iter().zip(LATE_TOKENS..).map(next)));
        self.running = Some(Running { pipeline, sampling });
        if must_wait {
            self.finish_running()?;
        }
        Ok(())
    }

    /// Waits for any step that is running, and delivers its tokens. Returns one for each of its rows.
    pub(super) fn finish_running(&mut self) -> Result<Vec<u32>, Error> {
        let Some(running) = &self.running else { return Ok(Vec::new()) };
        let samples = running.pipeline.wait().map_err(Error::failed)?;
        let sampling = self.running.take().into_iter().flat_map(|running| running.sampling);
        let deliver = |(id, sample): (SequenceId, Result<_, _>)| {
            let outcome = sample.map_err(Error::failed).and_then(|sample| {
                self.sequences
                    .get_mut(&id)
                    .map(|sequence| sequence.accept(sample))
                    .ok_or_else(|| Error::failed("cancelled"))
            });
            if let Next::Token(token) = self.settle(id, outcome) {
                self.scheduler.resolve(id, token);
                return token;
            }
            self.scheduler.remove(id);
            0
        };
        Ok(sampling.zip(samples).map(deliver).collect())
    }
}
