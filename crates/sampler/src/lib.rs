//! Chooses each next token from a row of logits, without ever sorting the vocabulary.
//!
//! The noise for a token depends on the seed and the token's position alone, so a sequence gets the same tokens
//! however it is batched, cached, preempted or drafted for.

mod constraint;
mod draw;
mod guess;
mod logprobs;
mod noise;
mod request;
mod row;

use std::collections::HashMap;

pub use constraint::{Constraint, Guidance, Mask};
pub use guess::Guess;
pub use logprobs::Logprobs;
pub use noise::Noise;
pub use request::Request;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Zero picks the likeliest token.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// Reports each token's log probability, and those of this many of the likeliest.
    pub logprobs: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            logprobs: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the model produced logits that are not finite")]
    NotFinite,
    #[error("the constraint allows none of the model's tokens")]
    NothingAllowed,
}

/// One sequence's sampler.
pub struct Sampler {
    settings: Settings,
    /// How often each token has been generated.
    counts: HashMap<u32, u32>,
    position: u64,
}

impl Sampler {
    pub fn new(settings: Settings) -> Self {
        Self { settings, counts: HashMap::new(), position: 0 }
    }

    pub fn sample(&mut self, logits: &[f32], mask: Option<&Mask>) -> Result<Sample, Error> {
        if logits.is_empty() || !row::all_finite(logits) {
            return Err(Error::NotFinite);
        }
        let token = draw::draw(&mut self.scores(logits, mask), &self.settings, self.noise(0));
        Ok(self.impose(token.ok_or(Error::NothingAllowed)? as u32, Some(logits)))
    }

    /// The token that is likeliest to be sampled `ahead` tokens from now, going by another model's `logits`.
    pub fn guess(&self, logits: &[f32], mask: Option<&Mask>, ahead: usize) -> Option<Guess> {
        guess::guess(&self.scores(logits, mask), &self.settings, self.noise(ahead))
    }

    /// Whether even a token that is imposed needs its logits, for its log probability.
    pub fn needs_logits(&self) -> bool {
        self.settings.logprobs.is_some()
    }

    /// Takes `token` as the next one, just as if it had been drawn.
    pub fn impose(&mut self, token: u32, logits: Option<&[f32]>) -> Sample {
        self.position += 1;
        *self.counts.entry(token).or_default() += 1;
        Sample { token, logprobs: self.settings.logprobs.zip(logits).map(|(top, row)| Logprobs::of(row, token, top)) }
    }

    /// Leaves the work of [`Self::sample`], or of [`Self::impose`], to the device that has the logits.
    /// Its token is then to be imposed.
    pub fn request(&self, imposed: Option<u32>, mask: Option<&Mask>) -> Request {
        Request::new(&self.settings, self.changes(), self.noise(0), imposed, mask.cloned())
    }

    fn noise(&self, ahead: usize) -> Noise {
        Noise::new(self.settings.seed, self.position + ahead as u64)
    }

    /// What the bias and the penalties add to tokens' logits.
    fn changes(&self) -> impl Iterator<Item = (u32, f32)> {
        let Settings { presence_penalty, frequency_penalty, ref logit_bias, .. } = self.settings;
        let penalized = (presence_penalty != 0.0 || frequency_penalty != 0.0).then_some(&self.counts);
        let penalty =
            move |(&token, &count): (&u32, &u32)| (token, -presence_penalty - frequency_penalty * count as f32);
        logit_bias.iter().copied().chain(penalized.into_iter().flatten().map(penalty))
    }

    fn scores(&self, logits: &[f32], mask: Option<&Mask>) -> Vec<f32> {
        let mut scores = logits.to_vec();
        for (token, change) in self.changes() {
            if let Some(score) = scores.get_mut(token as usize) {
                *score += change;
            }
        }
        mask.inspect(|mask| mask.apply(&mut scores));
        scores
    }
}
