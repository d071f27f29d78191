//! Mixtures of experts.

use candle_core::{Result, bail};

use crate::{Fused, Rows};

pub trait Experts: Send + Sync {
    /// `logits` has a column for each expert, and `tokens` is the token of each row.
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> Result<Rows>;
}

/// How a row's logits become its experts, and their shares of the result.
#[derive(Clone)]
pub struct Routing {
    pub top_k: usize,
    /// Logits first become `cap * tanh(logit / cap)`.
    pub cap: Option<f32>,
    pub score: Score,
    /// Added to the scores for choosing, and left out of the shares.
    pub bias: Option<Vec<f32>>,
    /// `[tokens, top_k]` experts, taken whatever the scores. A token may have one expert twice.
    pub table: Option<Vec<u32>>,
    /// How many experts, at the end of the list, take every row besides the `top_k`.
    pub always: usize,
    /// Whether a row's shares are made to add up to one.
    pub normalize: bool,
    /// What the shares are multiplied by after that.
    pub scale: f32,
    /// How many experts come before those that are here, and how many after. Other ranks add their results.
    pub elsewhere: (usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Score {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

impl Routing {
    /// Keeps a row whose scores are all zero from being divided by zero.
    pub(crate) const TINY: f32 = 1e-20;

    pub fn new(top_k: usize, score: Score) -> Self {
        Self {
            top_k,
            cap: None,
            score,
            bias: None,
            table: None,
            always: 0,
            normalize: true,
            scale: 1.0,
            elsewhere: (0, 0),
        }
    }

    /// The number of all experts, when so many are here.
    pub(crate) fn experts(&self, here: usize) -> usize {
        self.elsewhere.0 + here + self.elsewhere.1
    }

    pub(crate) fn check(&self, here: usize) -> Result<()> {
        let routed = self.experts(here).saturating_sub(self.always);
        let bias_fits = self.bias.as_ref().is_none_or(|bias| bias.len() == routed);
        let table_fits = self.table.iter().flatten().all(|&expert| (expert as usize) < routed);
        if !(here > 0 && (1..=routed).contains(&self.top_k) && bias_fits && table_fits) {
            bail!("a routing to {} experts doesn't fit the {routed} that there are", self.top_k);
        }
        Ok(())
    }
}
