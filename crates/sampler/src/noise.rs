//! The randomness behind one token: a race in which every token of the vocabulary has its own waiting time.
//!
//! The token with the greatest weight over its exponential wait is a fair draw. And two models that nearly agree pick
//! the same winner from the same waits, which is what lets a small model guess a sampled token.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    pub keys: [u32; 2],
}

impl Noise {
    pub(crate) fn new(seed: u64, position: u64) -> Self {
        let mut source = ChaCha8Rng::seed_from_u64(seed);
        source.set_stream(position);
        Self { keys: source.random() }
    }

    /// Uniform, above zero, and never more than the token's wait.
    #[inline(always)]
    pub(crate) fn quantile(self, token: u32) -> f32 {
        let x = token.wrapping_add(self.keys[0]).wrapping_mul(0x9e37_79b1);
        let x = (x ^ x >> 16 ^ self.keys[1]).wrapping_mul(0x7feb_352d);
        let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
        ((x >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32
    }

    pub(crate) fn wait(self, token: u32) -> f32 {
        -(-self.quantile(token)).ln_1p()
    }
}
