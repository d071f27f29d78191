//! What a draft model expects another model to draw from the same noise.

use crate::draw::GREEDY_BELOW;
use crate::{Noise, Settings, row};

/// A token that a draft model ranks lower is next to never right.
const CANDIDATES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    /// How much the runner-up's log weight would have to rise for it to win.
    pub margin: f32,
}

pub fn guess(scores: &[f32], settings: &Settings, noise: Noise) -> Option<Guess> {
    let is_greedy = settings.temperature < GREEDY_BELOW;
    let (count, temperature) = match is_greedy {
        true => (2, 1.0),
        false => (settings.top_k.unwrap_or(CANDIDATES).min(CANDIDATES), settings.temperature),
    };
    let top = row::top(scores, count);
    let peak = top.first()?.1;
    let weights: Vec<_> = top.iter().map(|&(_, score)| ((score - peak) / temperature).exp()).collect();
    let (mut room, mut results) = (settings.top_p * weights.iter().sum::<f32>(), Vec::new());
    for (&(token, _), weight) in top.iter().zip(weights) {
        results.push((token, (weight / if is_greedy { 1.0 } else { noise.wait(token) }).ln()));
        room -= weight;
        if room <= 0.0 && !is_greedy {
            break;
        }
    }
    results.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (token, best) = results[0];
    Some(Guess { token, margin: results.get(1).map_or(f32::INFINITY, |(_, second)| best - second) })
}
