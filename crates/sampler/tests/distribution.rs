//! The sampler against the textbook method: sort, cut, renormalize.

use tallow_sampler::{Error, Mask, Sampler, Settings};

const DRAWS: usize = 20_000;

/// Distinct values in no order, across several strides.
fn logits() -> Vec<f32> {
    (0..601).map(|token| -(((token * 257 + 100) % 601 + 1) as f32).ln() * 1.5).collect()
}

fn textbook(logits: &[f32], settings: &Settings) -> Vec<f64> {
    let weight = |token: usize| f64::from(logits[token] / settings.temperature).exp();
    let mut kept: Vec<usize> = (0..logits.len()).collect();
    kept.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    kept.truncate(settings.top_k.unwrap_or(usize::MAX));
    let mass = |tokens: &[usize]| tokens.iter().map(|&token| weight(token)).sum::<f64>();
    let filled = (1..kept.len()).find(|&count| mass(&kept[..count]) >= f64::from(settings.top_p) * mass(&kept));
    kept.truncate(filled.unwrap_or(usize::MAX));
    let bar = weight(kept[0]) * f64::from(settings.min_p);
    kept.retain(|&token| weight(token) >= bar);
    (0..logits.len()).map(|token| if kept.contains(&token) { weight(token) / mass(&kept) } else { 0.0 }).collect()
}

fn tokens(settings: Settings, logits: &[f32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(settings);
    (0..count).map(|_| sampler.sample(logits, None).unwrap().token).collect()
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let cases = [
        (1.0, None, 1.0, 0.0),
        (0.7, None, 0.9, 0.0),
        (2.0, None, 0.3, 0.0),
        (1.5, Some(7), 1.0, 0.0),
        (1.5, Some(40), 0.6, 0.0),
        (1.3, None, 0.95, 0.05),
        (1.0, None, 0.0, 0.0),
        (1.0, Some(1), 1.0, 1.0),
    ];
    for (temperature, top_k, top_p, min_p) in cases {
        let settings = Settings { temperature, top_k, top_p, min_p, ..Settings::default() };
        let mut counts = vec![0.0; 601];
        tokens(settings.clone(), &logits(), DRAWS).into_iter().for_each(|token| counts[token as usize] += 1.0);
        for (token, (count, p)) in counts.iter().zip(textbook(&logits(), &settings)).enumerate() {
            let expected = p * DRAWS as f64;
            let slack = if p > 0.0 { 4.5 * expected.sqrt() + 3.0 } else { 0.0 };
            assert!(
                (count - expected).abs() <= slack,
                "{settings:?}: token {token} came {count} times, not {expected}"
            );
        }
    }
}

#[test]
fn the_seed_decides() {
    let run = |seed| tokens(Settings { seed, ..Settings::default() }, &logits(), 50);
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn bias_and_penalties_shift_scores() {
    let (greedy, logits) = (Settings { temperature: 0.0, ..Settings::default() }, [3.0, 2.1, 0.0]);
    assert_eq!(tokens(Settings { logit_bias: vec![(2, 4.0)], ..greedy.clone() }, &logits, 2), [2, 2]);
    assert_eq!(tokens(Settings { presence_penalty: 1.0, ..greedy.clone() }, &logits, 4), [0, 1, 0, 0]);
    assert_eq!(tokens(Settings { frequency_penalty: 0.5, ..greedy }, &logits, 5), [0, 0, 1, 0, 1]);
}

#[test]
fn logprobs_are_of_the_raw_distribution() {
    let settings = Settings { temperature: 0.0, logit_bias: vec![(0, 9.0)], logprobs: Some(2), ..Settings::default() };
    let logprobs =
        Sampler::new(settings).sample(&[0.1f32, 0.6, 0.3].map(|p| p.ln() + 5.0), None).unwrap().logprobs.unwrap();
    assert_eq!(logprobs.top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 2]);
    for (logprob, p) in [(logprobs.chosen, 0.1), (logprobs.top[0].1, 0.6), (logprobs.top[1].1, 0.3)] {
        assert!((logprob.exp() - p).abs() < 1e-6);
    }
}

#[test]
fn a_nan_is_an_error() {
    assert_eq!(Sampler::new(Settings::default()).sample(&[0.0, f32::NAN], None), Err(Error::NotFinite));
}

#[test]
fn a_mask_outranks_bias_and_filters() {
    let logits: Vec<f32> = (0..100).map(|token| token as f32).collect();
    let settings = Settings { top_k: Some(3), top_p: 0.99, logit_bias: vec![(0, 100.0)], ..Settings::default() };
    let (mut sampler, mask) = (Sampler::new(settings), Mask([0, 0b110].into()));
    let drawn: std::collections::BTreeSet<_> =
        (0..50).map(|_| sampler.sample(&logits, Some(&mask)).unwrap().token).collect();
    assert_eq!(drawn, [33, 34].into());
    assert_eq!(sampler.sample(&logits, Some(&Mask::all_but(0..100, 100))), Err(Error::NothingAllowed));
}

/// Drawn apart, the two would agree one time in four. No coupling can do better than their overlap, which is 0.9.
#[test]
fn a_guess_from_like_logits_is_mostly_right() {
    let blurred: Vec<_> = logits().iter().enumerate().map(|(token, logit)| logit + (token % 3) as f32 * 0.3).collect();
    let mut sampler = Sampler::new(Settings { top_p: 0.95, ..Settings::default() });
    let mut is_right = || {
        let guesses = [0, 1].map(|ahead| sampler.guess(&blurred, None, ahead).unwrap().token);
        guesses.map(|guess| guess == sampler.sample(&logits(), None).unwrap().token)
    };
    let right = (0..1000).flat_map(|_| is_right()).filter(|&right| right).count();
    assert!((1500..1900).contains(&right), "{right} of 2000");
}
