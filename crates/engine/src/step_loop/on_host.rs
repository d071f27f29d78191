//! Steps whose logits come to the host: all on a CPU, and on a GPU those that have drafts.

use std::collections::HashMap;
use std::time::Instant;

use candle_core::Tensor;
use rayon::prelude::*;
use tallow_scheduler::{Plan, Readiness, SequenceId};

use super::StepLoop;
use crate::Error;
use crate::sequence::Sequence;
use crate::speculation::Outcome;

/// A sequence's rows of logits: for its next token, and for the token after each of its draft's.
type LogitRows = HashMap<SequenceId, Vec<usize>>;

impl StepLoop {
    /// `planned` is when drafting for the step began.
    pub(super) fn run_on_host(&mut self, plan: Plan, planned: Instant) -> Result<(), Error> {
        let (mut rows, mut next_row) = (LogitRows::new(), 0..);
        for chunk in plan.chunks.iter().filter(|chunk| chunk.logits() > 0) {
            rows.entry(chunk.sequence).or_default().extend(next_row.by_ref().take(chunk.logits()));
        }
        let wagers = plan.chunks.iter().filter(|chunk| chunk.is_all_or_nothing());
        let wagers: Vec<_> = wagers.map(|chunk| (chunk.sequence, chunk.drafted)).collect();
        let (start, drafted) = (Instant::now(), next_row.start - rows.len());
        let (plain, batch) = (plan.tokens() - drafted, self.batch(plan)?);
        let logits = self.runner.logits(&batch)?;
        let computed = start.elapsed();
        let gained = self.choose_tokens(&logits, &rows);

        let redone = wagers.iter().filter_map(|(id, drafted)| gained.get(id).filter(|&gained| gained < drafted)).sum();
        let gained: usize = gained.values().sum();
        self.drafts.add(drafted, gained);
        self.pace.observe(plain - rows.len(), computed.as_secs_f32());
        // On a CPU, sampling a token takes as long with a draft as without.
        let end = if self.runner.pipeline.is_some() { planned.elapsed() } else { start - planned + computed };
        let (step_seconds, extra_seconds) = (computed.as_secs_f32(), (end - computed).as_secs_f32());
        self.speculator.record(&Outcome { rows: plain, drafted, gained, redone, step_seconds, extra_seconds });
        Ok(())
    }

    /// Samples a token for each sequence, and goes on for as long as its draft holds and its masks come in time.
    /// Returns how many more than one each got.
    fn choose_tokens(&mut self, logits: &Tensor, rows: &LogitRows) -> HashMap<SequenceId, usize> {
        let (mut next, mut gained): (HashMap<_, _>, HashMap<_, _>) =
            (rows.iter().map(|(&id, rows)| (id, rows[0])).collect(), HashMap::new());
        while !next.is_empty() {
            let sampling = self.sequences.iter_mut().filter_map(|(id, sequence)| Some((*id, sequence, *next.get(id)?)));
            let advance = |(id, sequence, row): (SequenceId, &mut Sequence, usize)| {
                let logits = logits.get(row).and_then(|row| row.to_vec1()).map_err(Error::failed);
                (id, logits.and_then(|logits| sequence.advance(&logits)))
            };
            let outcomes: Vec<_> = sampling.collect::<Vec<_>>().into_par_iter().map(advance).collect();
            let results: Vec<_> = outcomes.into_iter().map(|(id, outcome)| (id, self.settle(id, outcome))).collect();
            self.scheduler.commit(results);

            if next.keys().any(|&id| self.scheduler.foretold(id).is_some()) {
                self.follow_guides();
            }
            next.retain(|&id, row| {
                let can_go_on = |sequence: &Sequence| !sequence.is_finished && sequence.readiness() != Readiness::Soon;
                let foretold = self.scheduler.foretold(id).filter(|_| self.sequences.get(&id).is_some_and(can_go_on));
                foretold.inspect(|&tokens| *row = rows[&id][tokens]).is_some()
            });
            next.keys().for_each(|&id| *gained.entry(id).or_default() += 1);
        }
        gained
    }
}
