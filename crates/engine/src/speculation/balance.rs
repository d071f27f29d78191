//! What speculation has saved and lost, which bounds what it may lose.

/// The share of all time that a source of drafts may waste in trying. There are two sources.
const ALLOWANCE: f32 = 0.009;
/// The most seconds that it can have in hand, and those that it starts with.
const RESERVE: f32 = 0.5;

pub struct Balance(f32);

impl Default for Balance {
    fn default() -> Self {
        Self(RESERVE)
    }
}

impl Balance {
    pub fn is_solvent(&self) -> bool {
        self.0 > 0.0
    }

    /// A step took `seconds`, in which the source saved `saved`, or lost it.
    pub fn enter(&mut self, seconds: f32, saved: f32) {
        self.0 = (self.0 + ALLOWANCE * seconds + saved).min(RESERVE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_is_always_wrong_wastes_under_one_percent() {
        let (mut balance, mut wasted) = (Balance::default(), 0.0);
        for _ in 0..100_000 {
            let loss = if balance.is_solvent() { 0.02 } else { 0.0 };
            balance.enter(0.03 + loss, -loss);
            wasted += loss;
        }
        assert!((0.005..0.01).contains(&(wasted / 3000.0)), "{wasted}");
    }
}
