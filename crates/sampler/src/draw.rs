//! Temperature, then `top_k`, `top_p` and `min_p`, as transformers applies them. Tokens that tie stay or go together.

use crate::{Noise, Settings, row};

/// Below this, a temperature only risks overflow.
pub const GREEDY_BELOW: f32 = 1e-5;
/// Tokens that are ruled out of the race at once, in a loop that the compiler vectorizes.
const STRIDE: usize = 64;

/// `None` if every score is minus infinity.
pub fn draw(scores: &mut [f32], settings: &Settings, noise: Noise) -> Option<usize> {
    let peak = Some(row::max(scores)).filter(|peak| peak.is_finite())?;
    let likeliest = scores.iter().position(|&score| score == peak)?;
    if settings.temperature < GREEDY_BELOW {
        return Some(likeliest);
    }
    row::exponentiate(scores, peak, settings.temperature);
    let weights = &*scores;

    // Each filter keeps the tokens that weigh more than some floor. The likeliest weighs exactly 1.
    let last_of_top_k = settings.top_k.filter(|&k| k < weights.len()).and_then(|k| row::top(weights, k).pop());
    let floor = last_of_top_k.map_or(0.0, |(_, weight)| weight.next_down().max(0.0));
    let nucleus = settings.top_p * row::mass_above(weights, floor);
    let mut floor = floor.max(settings.min_p.min(1.0).next_down());

    // A token is in the nucleus if those heavier than it don't fill it. One that isn't rules out all lighter ones
    // too, so a race among the heavier has the nucleus's winner too, and halves the candidates' mass on average.
    loop {
        let token = race(weights, floor, likeliest, noise);
        if settings.top_p >= 1.0 || weights[token] >= 1.0 || row::mass_above(weights, weights[token]) < nucleus {
            return Some(token);
        }
        floor = weights[token];
    }
}

/// The first to finish among the tokens above `floor`, where a token takes its wait over its weight.
fn race(weights: &[f32], floor: f32, likeliest: usize, noise: Noise) -> usize {
    let (mut winner, mut best_time) = (likeliest, noise.wait(likeliest as u32));
    for (stride, first) in weights.chunks(STRIDE).zip((0u32..).step_by(STRIDE)) {
        let may_win = |token, weight: f32, time: f32| (weight > floor) & (noise.quantile(token) < weight * time);
        let entries = || stride.iter().enumerate().map(|(at, &weight)| (first + at as u32, weight));
        if entries().fold(false, |any, (token, weight)| any | may_win(token, weight, best_time)) {
            for (token, weight) in entries() {
                if may_win(token, weight, best_time) && noise.wait(token) < weight * best_time {
                    (winner, best_time) = (token as usize, noise.wait(token) / weight);
                }
            }
        }
    }
    winner
}
