//! Random weights, in every form.

use candle_core::{DType, Result};
use rand::RngExt;
use rand::seq::SliceRandom;

use super::Trial;
use crate::{Activation, Bits, GatedMlp, Grouped, Levels, Projection, Routing, Score, Weights};

/// What codes stand for, or `None` for floats, by the names that GPU kernels have for them.
pub const FORMATS: [(&str, Option<Levels>); 6] = [
    ("int3", Some(Levels::Integers(Bits::Three))),
    ("int4", Some(Levels::Integers(Bits::Four))),
    ("int8", Some(Levels::Integers(Bits::Eight))),
    ("e2m1", Some(Levels::E2m1)),
    ("e4m3", Some(Levels::E4m3)),
    ("bf16", None),
];

impl Trial<'_> {
    fn grouped(&mut self, levels: Levels, outputs: usize, group_of_input: Vec<u32>) -> Grouped {
        let (bits, is_symmetric, rng) = (levels.bits(), self.chance(0.5), &mut self.rng);
        let groups = outputs * group_of_input.iter().max().map_or(0, |&last| last as usize + 1);
        // Even FP8 codes are never NaN.
        let keep = if levels == Levels::E4m3 { 0xfefe_fefe } else { u32::MAX };
        let codes = (0..outputs * bits.words(group_of_input.len())).map(|_| rng.random::<u32>() & keep).collect();
        let step = 0.5 / f32::from(bits.max_code());
        let factors = (0..groups).map(|_| match levels {
            Levels::Integers(_) => {
                let zero = if is_symmetric { 4 } else { rng.random::<u8>() & bits.max_code() };
                (half::bf16::from_f32(rng.random_range(-step..step)).to_f32(), zero)
            }
            Levels::E2m1 => (2f32.powi(rng.random_range(-7..=-5)), 0),
            Levels::E4m3 => (2f32.powi(rng.random_range(-12..=-10)), 0),
        });
        let (scales, zeros) = factors.unzip();
        Grouped { levels, outputs, group_of_input, codes, scales, zeros }
    }

    /// With `is_awkward`, integers' groups may be of any size and in any order.
    pub fn projection(
        &mut self,
        format: Option<Levels>,
        (outputs, inputs): (usize, usize),
        is_awkward: bool,
    ) -> Result<Projection> {
        let weights = match format {
            None => {
                let dtype = self.one_of([DType::F32, DType::F16, DType::BF16]);
                Weights::Float((self.tensor(&[outputs, inputs])? * 0.2)?.to_dtype(dtype)?)
            }
            Some(levels) => {
                let size = match levels {
                    Levels::Integers(_) if is_awkward => self.one_of([16, 32, 48, 64, 128, inputs]),
                    Levels::Integers(_) => self.one_of([32, 64, 128]),
                    Levels::E2m1 => 32,
                    Levels::E4m3 => 128,
                };
                // A rank's part may start within a block.
                let start = if is_awkward && levels == Levels::E4m3 { self.one_of([0, 64]) } else { 0 };
                let mut groups = Grouped::consecutive(start + inputs, size).split_off(start);
                if is_awkward && matches!(levels, Levels::Integers(_)) && self.chance(0.3) {
                    groups.shuffle(&mut self.rng);
                }
                Weights::Grouped(self.grouped(levels, outputs, groups))
            }
        };
        Ok(Projection { weights, bias: self.chance(0.3).then(|| self.tensor(&[outputs])).transpose()? })
    }

    pub fn any_projection(&mut self, dims: (usize, usize)) -> Result<Projection> {
        let (_, format) = self.one_of(FORMATS);
        self.projection(format, dims, true)
    }

    pub fn any_activation(&mut self) -> Activation {
        let [capped, uncapped] = [Some(0.4), None].map(|up_cap| Activation::Situ { gate_cap: 0.7, up_cap });
        self.one_of([Activation::Silu, Activation::Silu, Activation::ClampedSilu { limit: 0.5 }, capped, uncapped])
    }

    pub fn mlp(
        &mut self,
        (width, inner): (usize, usize),
        activation: Activation,
        projection: impl Fn(&mut Self, (usize, usize)) -> Result<Projection>,
    ) -> Result<GatedMlp> {
        let [gate, up, down] = [(inner, width), (inner, width), (width, inner)].map(|dims| projection(self, dims));
        Ok(GatedMlp { gate: gate?, up: up?, down: down?, activation })
    }

    pub fn any_routing(&mut self, experts: usize, tokens: usize) -> Result<Routing> {
        let always = self.below(0..experts.min(3));
        let (routed, score) = (experts - always, self.one_of([Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus]));
        let top_k = self.below(1..routed + 1);
        Ok(Routing {
            cap: self.chance(0.3).then_some(1.5),
            bias: self.chance(0.5).then(|| self.tensor(&[routed])?.to_vec1()).transpose()?,
            table: self.chance(0.2).then(|| (0..tokens * top_k).map(|_| self.below(0..routed) as u32).collect()),
            always,
            normalize: self.chance(0.5),
            scale: 1.7,
            ..Routing::new(top_k, score)
        })
    }
}
