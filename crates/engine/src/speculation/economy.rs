//! What a right guess is worth, what a row costs, and how each source of guesses has done.

use super::balance::Balance;
use super::cost::Cost;

/// What a GPU loses by waiting for a step's logits and not running ahead, as a share of the step. A cautious estimate.
const GPU_DETOUR: f32 = 0.3;

/// What came of a step on the host.
pub struct Outcome {
    /// The rows that it would have had anyway.
    pub rows: usize,
    pub drafted: usize,
    /// Tokens that were sampled from drafts' rows.
    pub gained: usize,
    /// Those of them that must be computed again, as a slot can't keep part of a draft.
    pub redone: usize,
    pub step_seconds: f32,
    /// The time beside that which it took to speculate.
    pub extra_seconds: f32,
}

pub struct Economy {
    pub cost: Cost,
    /// What a step loses by having any draft at all, as a share of its time.
    pub detour: f32,
    /// How many times as fast speculation has lately made the steps.
    speedup: f32,
    pub matching: Balance,
    pub modelling: Balance,
}

impl Economy {
    pub fn new(is_gpu: bool) -> Self {
        let (matching, modelling) = Default::default();
        let detour = if is_gpu { GPU_DETOUR } else { 0.0 };
        Self { cost: Cost::new(is_gpu), detour, speedup: 1.0, matching, modelling }
    }

    /// The seconds that a guess is expected to save, as one more row in a step of `rows` and `drafted`.
    pub fn gain(&self, chance: f32, rows: usize, drafted: usize) -> f32 {
        let token_seconds = self.cost.of(rows) / rows as f32 / self.speedup.max(1.0);
        chance * token_seconds - (self.cost.of(rows + drafted + 1) - self.cost.of(rows + drafted))
    }

    pub fn record(&mut self, outcome: &Outcome, has_modelled: bool) {
        let &Outcome { rows, drafted, gained, redone, step_seconds, extra_seconds } = outcome;
        self.cost.observe(rows + drafted, step_seconds);
        let taken = step_seconds + extra_seconds + self.cost.of(rows + redone) - self.cost.of(rows);
        // Going by this step's own time cancels its noise.
        let plain_step = step_seconds * self.cost.of(rows) / self.cost.of(rows + drafted) / (1.0 + self.detour);
        let unaided = plain_step * (rows + gained) as f32 / rows as f32;
        self.enter(taken, unaided, has_modelled);
    }

    /// A GPU ran a step without drafts. It `has_waited` if the next is to have some.
    pub fn record_plain(&mut self, seconds: f32, has_waited: bool) {
        self.enter(seconds, if has_waited { seconds / (1.0 + self.detour) } else { seconds }, false);
    }

    fn enter(&mut self, taken: f32, unaided: f32, has_modelled: bool) {
        self.modelling.enter(taken, if has_modelled { unaided - taken } else { 0.0 });
        self.matching.enter(taken, if has_modelled { 0.0 } else { unaided - taken });
        self.speedup += 0.05 * (unaided / taken.max(f32::MIN_POSITIVE) - self.speedup);
    }
}
