//! Text that can say how it went on, the last time that it ended like this.

/// The lengths of the endings that are indexed.
const ORDERS: [usize; 4] = [1, 2, 4, 12];
/// A longer match says no more about the next token.
const LONGEST_MATCH: usize = 32;

#[derive(Default)]
pub struct Corpus {
    pub tokens: Vec<u32>,
    /// By the hash of an ending, the latest position that followed it. Collisions lose matches, and never make one up.
    table: Vec<u32>,
    indexed: usize,
}

#[derive(Clone, Copy)]
pub struct Match<'a> {
    pub len: usize,
    /// What followed, which is never nothing.
    pub sequel: &'a [u32],
}

impl Corpus {
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// Lets the tokens that have been added be found.
    pub fn index(&mut self) {
        let size = (ORDERS.len() * self.tokens.len()).next_power_of_two().max(1 << 12);
        if self.table.len() < size {
            (self.table, self.indexed) = (vec![0; size], 0);
        }
        for position in self.indexed..self.tokens.len() {
            for place in places(&self.tokens[..position], self.table.len()) {
                self.table[place] = position as u32;
            }
        }
        self.indexed = self.tokens.len();
    }

    /// The longest match of the end of `text`.
    pub fn find(&self, text: &[u32]) -> Option<Match<'_>> {
        let matches = places(text, self.table.len()).filter_map(|place| {
            let (before, sequel) = self.tokens.split_at(*self.table.get(place)? as usize);
            let alike = before.iter().rev().zip(text.iter().rev()).take_while(|(a, b)| a == b);
            Some(Match { len: alike.take(LONGEST_MATCH).count(), sequel })
        });
        matches.filter(|found| found.len > 0).max_by_key(|found| found.len)
    }
}

/// Where each of the endings of `text` belongs in a table whose `size` is a power of two.
fn places(text: &[u32], size: usize) -> impl Iterator<Item = usize> {
    let hashes = text.iter().rev().take(ORDERS[ORDERS.len() - 1]).scan(1, |hash: &mut u64, &token| {
        *hash = (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some((*hash >> 32) as usize)
    });
    (1..).zip(hashes).filter(|(order, _)| ORDERS.contains(order)).map(move |(_, hash)| hash & size.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_over_the_latest() {
        let mut corpus = Corpus::new(vec![1, 2, 3, 4, 50, 51, 9, 3, 4, 60]);
        assert!(corpus.find(&[3, 4]).is_none());
        corpus.index();
        let find = |text: &[u32]| corpus.find(text).map(|found| (found.len, found.sequel[0]));
        assert_eq!(
            [find(&[7, 1, 2, 3, 4]), find(&[7, 3, 4]), find(&[60]), find(&[])],
            [Some((4, 50)), Some((2, 60)), None, None]
        );
    }
}
