//! What is kept of each sequence for drafting: its text, and the two forecasts of how that goes on.

use super::corpus::Corpus;
use super::forecast::{Forecast, Grade, grade};

/// By the length of the match.
const MATCHES: [Grade; 8] = [
    grade(1.0, 0.1),
    grade(2.0, 0.22),
    grade(3.0, 0.35),
    grade(4.0, 0.5),
    grade(6.0, 0.65),
    grade(8.0, 0.8),
    grade(16.0, 0.9),
    grade(32.0, 0.96),
];
/// By a draft model's margin over its second choice.
const MARGINS: [Grade; 7] = [
    grade(0.0, 0.3),
    grade(0.3, 0.38),
    grade(0.7, 0.48),
    grade(1.2, 0.6),
    grade(2.0, 0.74),
    grade(3.0, 0.86),
    grade(5.0, 0.95),
];

pub struct Notes {
    pub text: Corpus,
    pub matched: Forecast,
    pub modelled: Forecast,
}

impl Notes {
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { text: Corpus::new(prompt), matched: Forecast::new(&MATCHES), modelled: Forecast::new(&MARGINS) }
    }

    /// Learns from the last forecasts, and clears them.
    pub fn review(&mut self) {
        self.matched.restart(&self.text.tokens);
        self.modelled.restart(&self.text.tokens);
    }

    /// Forecasts up to `most` tokens from the longest match, in its own text or in its account's `history`.
    pub fn look_up(&mut self, history: Option<&Corpus>, most: usize, vocab_size: usize) {
        self.text.index();
        let text = &self.text.tokens;
        let matches = history.into_iter().chain([&self.text]).filter_map(|corpus| corpus.find(text));
        let Some(found) = matches.max_by_key(|found| found.len) else { return };
        // A match that runs into the text's own end is a loop.
        let sequel = found.sequel.iter().cycle().take(most).take_while(|&&token| (token as usize) < vocab_size);
        (found.len..).zip(sequel).for_each(|(len, &token)| self.matched.push(token, len as f32));
    }

    /// The forecast that expects more of its tokens to be right.
    pub fn best(&self) -> &Forecast {
        let expected = |forecast: &Forecast| forecast.chances().sum::<f32>();
        if expected(&self.modelled) > expected(&self.matched) { &self.modelled } else { &self.matched }
    }
}
