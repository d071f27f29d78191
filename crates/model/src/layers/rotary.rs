//! Rotary position embedding, and the ways of stretching it over a longer context.

use std::f64::consts::TAU;

use candle_core::{Device, Tensor};
use serde::Deserialize;
use tallow_kernels::Angles;

use super::DecoderConfig;
use crate::loader::Settings;
use crate::{Error, Result};

#[derive(Clone, Default, Deserialize)]
pub struct RotaryConfig {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Some configs have both.
    r#type: Option<String>,
    pub rope_theta: Option<f64>,
    /// The share of each head that turns.
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    pub attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

#[derive(Clone, PartialEq)]
pub struct Rotary {
    /// Radians a position, for each pair of elements.
    frequencies: Vec<f32>,
    magnitude: f32,
}

impl Rotary {
    pub fn new(settings: &Settings, model: &DecoderConfig, config: &RotaryConfig, head_dim: usize) -> Result<Self> {
        let required =
            |value: Option<f64>, name| value.ok_or_else(|| settings.error(format!("rotary scaling needs `{name}`")));
        let pairs = (head_dim as f64 * config.partial_rotary_factor.unwrap_or(1.0)) as usize / 2;
        if !(1..=head_dim / 2).contains(&pairs) {
            return Err(settings.error("partial_rotary_factor must leave from two elements to a whole head"));
        }
        let theta = config.rope_theta.unwrap_or(10_000.0);
        let natural = |pair: usize| theta.powf(-(pair as f64) / pairs as f64);
        let context = f64::from(model.max_position_embeddings.get());
        let original_context = config.original_max_position_embeddings.unwrap_or(context);

        // Each method slows a pair's rotation by `factor`, wholly or by a share from 0 to 1.
        let (factor, slowed, magnitude): (f64, Box<dyn Fn(usize) -> f64>, f64) =
            match config.rope_type.as_deref().or(config.r#type.as_deref()).unwrap_or("default") {
                // Dynamic scaling sets in only past `max_position_embeddings`, where the context ends.
                "default" | "dynamic" => (1.0, Box::new(|_| 0.0), 1.0),
                "linear" => (required(config.factor, "factor")?, Box::new(|_| 1.0), 1.0),
                "llama3" => {
                    let low = required(config.low_freq_factor, "low_freq_factor")?;
                    let high = required(config.high_freq_factor, "high_freq_factor")?;
                    let slowed = move |pair| 1.0 - ramp(original_context * natural(pair) / TAU, low, high);
                    (required(config.factor, "factor")?, Box::new(slowed), 1.0)
                }
                "yarn" => {
                    let factor = config.factor.unwrap_or(context / original_context);
                    let pair_making = |turns: f64| pairs as f64 * (original_context / (turns * TAU)).ln() / theta.ln();
                    let (mut first, mut last) =
                        (pair_making(config.beta_fast.unwrap_or(32.0)), pair_making(config.beta_slow.unwrap_or(1.0)));
                    if config.truncate.unwrap_or(true) {
                        (first, last) = (first.floor(), last.ceil());
                    }
                    let slowed = move |pair| ramp(pair as f64, first.max(0.0), last.min((2 * pairs - 1) as f64));
                    (factor, Box::new(slowed), config.yarn_magnitude(factor))
                }
                other => {
                    let supported = "default, dynamic, linear, llama3 and yarn";
                    return Err(Error::unsupported(format!("rope_type `{other}`"), supported));
                }
            };
        let frequency = |pair| (natural(pair) * (1.0 - slowed(pair) + slowed(pair) / factor)) as f32;
        let frequencies: Vec<_> = (0..pairs).map(frequency).collect();
        if factor <= 0.0 || !magnitude.is_finite() || !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(settings.error("rope_theta and the rotary scaling factor must be positive"));
        }
        Ok(Self { frequencies, magnitude: magnitude as f32 })
    }

    /// How many elements of a head turn.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn angles(&self, positions: impl Iterator<Item = usize>, device: &Device) -> candle_core::Result<Angles> {
        let turn =
            |position: usize| self.frequencies.iter().map(move |frequency| (position as f32 * frequency).sin_cos());
        let (sin, cos) =
            positions.flat_map(turn).map(|(sin, cos)| (sin * self.magnitude, cos * self.magnitude)).unzip();
        let table = |values: Vec<f32>| Tensor::from_vec(values, ((), self.frequencies.len()), device);
        Ok(Angles { cos: table(cos)?, sin: table(sin)? })
    }
}

impl RotaryConfig {
    /// Reads the first of `paths` that the config has, or else the usual section. The outer levels fill the gaps.
    pub fn read(settings: &Settings, paths: &[&str]) -> Result<Self> {
        let own: Self =
            settings.parse_first(&[paths, &["rope_scaling", "rope_parameters"]].concat())?.unwrap_or_default();
        let outer = |key| settings.parse_first(&[&format!("rope_parameters/{key}"), key]);
        Ok(Self {
            rope_theta: own.rope_theta.or(outer("rope_theta")?),
            partial_rotary_factor: own.partial_rotary_factor.or(outer("partial_rotary_factor")?),
            ..own
        })
    }

    pub fn unscaled(self) -> Self {
        Self { rope_theta: self.rope_theta, partial_rotary_factor: self.partial_rotary_factor, ..Self::default() }
    }

    fn yarn_magnitude(&self, factor: f64) -> f64 {
        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => growth(own) / growth(all),
            _ => growth(1.0),
        })
    }
}

/// 0 up to `start` and 1 from `end` on, linear between.
fn ramp(x: f64, start: f64, end: f64) -> f64 {
    ((x - start) / (end - start).max(1e-3)).clamp(0.0, 1.0)
}
