//! Limits on what a sequence may say next.

use std::sync::Arc;

/// Steers one sequence, as a grammar or a thinking budget does. Unless it is quick, it runs on another thread.
pub trait Constraint: Send {
    /// Takes the token just sampled, or `None` before the first. The tokens that it forces count as taken too.
    fn advance(&mut self, sampled: Option<u32>) -> Result<Guidance, String>;

    /// Whether [`Self::advance`] is sure to cost less than handing it to another thread.
    fn is_quick(&self) -> bool {
        false
    }

    /// Whether the last [`Guidance`] holds to the end, so that a GPU need no longer wait for each token.
    fn is_done(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, Default)]
pub struct Guidance {
    /// Tokens that come next, whatever the model thinks.
    pub forced: Vec<u32>,
    /// What may be sampled after those. `None` allows anything.
    pub mask: Option<Mask>,
}

/// A set of tokens, as a bit for each. Tokens past its last word are not in it.
#[derive(Clone, Debug)]
pub struct Mask(pub Arc<[u32]>);

impl Mask {
    pub fn all_but(banned: impl IntoIterator<Item = u32>, vocab_size: usize) -> Self {
        let mut words = vec![u32::MAX; vocab_size.div_ceil(32)];
        for token in banned {
            if let Some(word) = words.get_mut(token as usize / 32) {
                *word &= !(1 << (token % 32));
            }
        }
        Self(words.into())
    }

    pub(crate) fn apply(&self, scores: &mut [f32]) {
        let words = self.0.iter().copied().chain(std::iter::repeat(0));
        for (scores, word) in scores.chunks_mut(32).zip(words) {
            match word {
                u32::MAX => {}
                0 => scores.fill(f32::NEG_INFINITY),
                _ => {
                    (0..).zip(scores).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, x)| *x = f32::NEG_INFINITY)
                }
            }
        }
    }
}
