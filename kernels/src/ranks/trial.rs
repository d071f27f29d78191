//! A test of the collective, for before a model is trusted to it.

use candle_core::{Device, Result, Tensor, bail};

use super::{Rank, Ranks};

/// A decoding step's rows, and a prompt's, which NCCL sends in other ways.
const SHAPES: [(usize, usize); 2] = [(1, 4096), (200, 4096)];
/// A GPU launches a step, then records it as a graph, and then replays that.
const ROUNDS: usize = 3;

impl Ranks {
    pub fn check_sums(&self) -> Result<()> {
        let count = self.members.len();
        for (round, shape) in SHAPES.into_iter().flat_map(|shape| (0..ROUNDS).map(move |round| (round, shape))) {
            // Small whole numbers, whose sums are exact in any order.
            let times = |factor: usize| {
                let values = (0..shape.0 * shape.1).map(|at| ((at + round) % 251 * factor) as f32);
                Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)
            };
            // Only the first rank's rows can be read, so the second sum shows what the others got.
            let twice = |rank: &Rank| rank.collective.sum(&rank.collective.sum(&times(rank.index + 1)?.into())?);
            let sum = self.step(self.members.iter().collect(), twice)?.swap_remove(0).to_tensor()?;
            if sum.to_vec2::<f32>()? != times(count * count * (count + 1) / 2)?.to_vec2::<f32>()? {
                bail!("{count} ranks got the sum of {} rows wrong, in round {round}", shape.0);
            }
        }
        Ok(())
    }
}
