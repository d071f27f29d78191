//! One choice of a token, as plain data for a device that samples by itself.

use std::collections::BTreeMap;

use crate::draw::GREEDY_BELOW;
use crate::{Mask, Noise, Settings};

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The token, if only its log probability is wanted.
    pub imposed: Option<u32>,
    /// What to add to logits. No token comes twice.
    pub changes: BTreeMap<u32, f32>,
    pub mask: Option<Mask>,
    /// Exactly zero for the likeliest token.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub noise: Noise,
    pub logprobs: Option<usize>,
}

impl Request {
    pub(crate) fn new(
        &Settings { temperature, top_k, top_p, min_p, logprobs, .. }: &Settings,
        all_changes: impl Iterator<Item = (u32, f32)>,
        noise: Noise,
        imposed: Option<u32>,
        mask: Option<Mask>,
    ) -> Self {
        let mut changes = BTreeMap::new();
        all_changes.for_each(|(token, change)| *changes.entry(token).or_default() += change);
        let temperature = if temperature < GREEDY_BELOW { 0.0 } else { temperature };
        Self { imposed, changes, mask, temperature, top_k, top_p, min_p, noise, logprobs }
    }
}
