//! Translates between a model's tokens and its draft model's, so that the two need not share a tokenizer.
//!
//! The draft model reads each token spelled out in its own, and guesses only tokens that both have. Most of any text is
//! made of those. Its scores come back under the model's ids, where they meet the same noise as the model's own.

use std::collections::HashMap;

/// Of a token that takes more than this to spell, the draft model reads only the end.
pub const MOST_PIECES: usize = 3;

pub struct Glossary {
    /// The draft model's tokens for each of the model's.
    pieces: Vec<Vec<u32>>,
    /// The two ids of each token that both have.
    shared: Vec<(u32, u32)>,
}

impl Glossary {
    /// Takes the bytes of the model's tokens and of the draft model's, in the order of their ids.
    pub fn new<T: AsRef<[u8]>>(ours: &[T], theirs: &[T]) -> Self {
        let (our_ids, ids) = (by_spelling(ours), by_spelling(theirs));
        let mut shared: Vec<_> = our_ids.iter().filter_map(|(bytes, &id)| Some((id, *ids.get(bytes)?))).collect();
        shared.sort_unstable();
        Self { pieces: ours.iter().map(|bytes| spell(bytes.as_ref(), &ids)).collect(), shared }
    }

    /// For models with one tokenizer, and these numbers of tokens.
    pub(super) fn identity(ours: usize, theirs: usize) -> Self {
        let ids: Vec<_> = (0..ours.max(theirs)).map(usize::to_le_bytes).collect();
        Self::new(&ids[..ours], &ids[..theirs])
    }

    /// One or more of the draft model's tokens.
    pub(super) fn pieces(&self, token: u32) -> &[u32] {
        self.pieces.get(token as usize).map_or(&[0], Vec::as_slice)
    }

    /// The draft model's logits, by the model's ids.
    pub(super) fn logits(&self, theirs: &[f32]) -> Vec<f32> {
        let mut ours = vec![f32::NEG_INFINITY; self.pieces.len()];
        for &(our_id, their_id) in &self.shared {
            theirs.get(their_id as usize).inspect(|&&logit| ours[our_id as usize] = logit);
        }
        ours
    }
}

/// Of tokens that are spelled alike it keeps the last: the earlier is SentencePiece's fallback for a byte.
fn by_spelling<T: AsRef<[u8]>>(tokens: &[T]) -> HashMap<&[u8], u32> {
    tokens.iter().map(T::as_ref).zip(0..).filter(|(bytes, _)| !bytes.is_empty()).collect()
}

/// Takes the longest token that fits, again and again. Any token will do for one that can't be spelled at all.
fn spell(mut bytes: &[u8], ids: &HashMap<&[u8], u32>) -> Vec<u32> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let len = (1..=bytes.len()).rfind(|&len| ids.contains_key(&bytes[..len])).unwrap_or(1);
        pieces.extend(ids.get(&bytes[..len]));
        bytes = &bytes[len..];
    }
    if pieces.is_empty() { vec![0] } else { pieces.split_off(pieces.len().saturating_sub(MOST_PIECES)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_spelled_out_and_only_shared_ones_are_guessed() {
        let glossary = Glossary::new(&["ab", "abxc", "ccccab", "x", "", "c", "c"], &["", "c", "a", "b", "ab"]);
        let spelled = [0, 1, 2, 3, 4, 7].map(|token| glossary.pieces(token));
        assert_eq!(spelled, [&[4][..], &[4, 1], &[1, 1, 4], &[0], &[0], &[0]]);
        let never = f32::NEG_INFINITY;
        assert_eq!(glossary.logits(&[0.0, 1.0, 2.0, 3.0, 4.0]), [4.0, never, never, never, never, never, 1.0]);
    }
}
