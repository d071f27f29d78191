//! How long a step takes by its number of rows, as measured on this machine, model and context.
//!
//! A few rows cost little more than one, as memory is the limit; many cost in proportion. So the time is taken to be
//! `row_seconds * hypot(knee, rows)`.

const KNEES: std::ops::RangeInclusive<f32> = 1.0..=512.0;
/// The most that one step's time is believed to stray, as a logarithm. More is another program, or a new context.
const SURPRISE: f32 = 0.3;
const LEAST_SECONDS: f32 = 1e-7;

pub struct Cost {
    knee: f32,
    row_seconds: f32,
    /// The last step's rows and seconds.
    last: Option<(usize, f32)>,
}

impl Cost {
    /// A first guess, whose scale the first step corrects.
    pub fn new(is_gpu: bool) -> Self {
        Self { knee: if is_gpu { 64.0 } else { 7.0 }, row_seconds: 1e-3, last: None }
    }

    pub fn of(&self, rows: usize) -> f32 {
        self.row_seconds * self.knee.hypot(rows as f32)
    }

    /// Takes the work to be next to free until it has been timed, so that it is tried.
    pub fn hopeful(self) -> Self {
        Self { row_seconds: LEAST_SECONDS, ..self }
    }

    /// An estimate that keeps its work from being tried would never be corrected, so it fades while unused.
    pub fn fade(&mut self) {
        self.row_seconds = (self.row_seconds * 0.995).max(LEAST_SECONDS);
    }

    pub fn observe(&mut self, rows: usize, seconds: f32) {
        let seconds = seconds.max(LEAST_SECONDS);
        let Some((last_rows, last_seconds)) = self.last.replace((rows, seconds)) else {
            return self.row_seconds *= seconds / self.of(rows);
        };
        // Neighbouring steps have the same context and the same noise, so their ratio tells of the knee alone.
        let error = (seconds / last_seconds * self.of(last_rows) / self.of(rows)).ln().clamp(-SURPRISE, SURPRISE);
        let flatness = |rows: usize| 1.0 / (1.0 + (rows as f32 / self.knee).powi(2));
        let slope = flatness(rows) - flatness(last_rows);
        self.knee =
            (self.knee * (0.05 * error * slope / (slope * slope + 0.01)).exp()).clamp(*KNEES.start(), *KNEES.end());
        self.row_seconds *= (seconds / self.of(rows)).powf(0.3);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_knee_is_found_while_the_machine_slows_down() {
        for knee in [2.0f32, 20.0] {
            let mut cost = Cost::new(false);
            for (step, rows) in [1, 4, 2, 9, 1, 3].into_iter().cycle().take(600).enumerate() {
                cost.observe(rows, knee.hypot(rows as f32) * (0.002 + step as f32 * 1e-5));
            }
            assert!(
                (cost.knee / knee - 1.0).abs() < 0.1 && (cost.row_seconds / 0.008 - 1.0).abs() < 0.1,
                "{}",
                cost.knee
            );
        }
    }
}
