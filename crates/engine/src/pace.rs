//! Keeps streams moving beside a long prompt, by sizing steps on a CPU to a time.

/// What a step aims at while somebody waits for its tokens: under a second, even when the machine falters.
const STEP_SECONDS: f32 = 0.45;
/// Fewer rows would take no less time, as the weights still have to be read.
const FEWEST_TOKENS: usize = 24;

pub struct Pace {
    /// The prompt tokens that fit in a step.
    pub tokens: usize,
}

impl Default for Pace {
    fn default() -> Self {
        Self { tokens: 2 * FEWEST_TOKENS }
    }
}

impl Pace {
    /// A step has computed `tokens` besides its decodes.
    pub fn observe(&mut self, tokens: usize, seconds: f32) {
        if tokens >= FEWEST_TOKENS {
            self.tokens = ((tokens as f32 * STEP_SECONDS / seconds) as usize).max(FEWEST_TOKENS);
        }
    }
}
