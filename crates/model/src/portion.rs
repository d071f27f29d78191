//! Which of a layer's heads, experts or channels a rank holds.

use std::ops::Range;

use candle_core::Tensor;

use crate::Result;

/// The largest group that quantizers use. The others, and the blocks of FP8 and MXFP4, divide it.
const GROUP: usize = 128;

/// Consecutive units, out of all that lie along one axis of a tensor.
#[derive(Clone, Copy)]
pub struct Portion {
    units: usize,
    first: usize,
    held: usize,
    /// The axis may have sections, such as queries, keys and values, in each of which a unit is this wide.
    widths: [usize; 3],
    /// Where there are more ranks than units, some hold a copy of another's, and their results count for nothing.
    is_spare: bool,
}

/// A rank's place among all.
#[derive(Clone, Copy)]
pub struct Seat {
    pub index: usize,
    pub count: usize,
}

impl Seat {
    /// As evenly as can be, and never more than to the first rank.
    pub fn deal(self, units: usize) -> Portion {
        let [first, end] = [self.index, self.index + 1].map(|index| (units * index).div_ceil(self.count));
        let held = (end - first).max(units.min(1));
        Portion { first: first.min(units - held), held, is_spare: first == end, ..units.into() }
    }

    /// Cuts between quantization groups, unless that would leave a rank with nothing.
    pub fn deal_channels(self, channels: usize) -> Portion {
        let sizes = (0..=GROUP.ilog2()).map(|power| 1 << power);
        let size = sizes.rev().find(|&size| channels.is_multiple_of(size) && channels / size >= self.count);
        self.deal(channels / size.unwrap_or(1)).times(size.unwrap_or(1))
    }

    /// Query heads, and the key heads that they read. Ranks that outnumber those share them, and split their queries.
    pub fn deal_heads(self, heads: usize, key_heads: usize) -> [Portion; 2] {
        let group = heads / key_heads;
        if key_heads >= self.count {
            let keys = self.deal(key_heads);
            return [keys.times(group), keys];
        }
        let key = self.index * key_heads / self.count;
        let sharers = Self { index: key, count: key_heads }.deal(self.count);
        let queries = Self { index: self.index - sharers.first, count: sharers.held }.deal(group);
        [
            Portion { units: heads, first: key * group + queries.first, ..queries },
            Portion { first: key, held: 1, ..key_heads.into() },
        ]
    }
}

impl From<usize> for Portion {
    /// All of an axis.
    fn from(units: usize) -> Self {
        Self { units, first: 0, held: units, widths: [1, 0, 0], is_spare: false }
    }
}

impl Portion {
    pub fn times(self, width: usize) -> Self {
        self.sections([width, 0, 0])
    }

    /// An axis with up to three sections, each of them like this one times a width.
    pub fn sections(self, widths: [usize; 3]) -> Self {
        Self { widths: widths.map(|width| width * self.widths[0]), ..self }
    }

    /// The length of the whole axis.
    pub fn total(self) -> usize {
        self.units * self.widths.iter().sum::<usize>()
    }

    pub fn len(self) -> usize {
        self.held * self.widths.iter().sum::<usize>()
    }

    pub fn is_whole(self) -> bool {
        self.held == self.units
    }

    /// What a rank's result is multiplied by before it is added to the others'.
    pub fn weight(self) -> f32 {
        f32::from(!self.is_spare)
    }

    /// What is held of an axis without sections.
    pub fn range(self) -> Range<usize> {
        self.first * self.widths[0]..self.first * self.widths[0] + self.len()
    }

    pub fn ranges(self) -> Vec<Range<usize>> {
        if self.is_whole() {
            return vec![self.range()];
        }
        let section = |start: &mut usize, width: usize| {
            let first = std::mem::replace(start, *start + self.units * width) + self.first * width;
            Some(first..first + self.held * width)
        };
        self.widths.into_iter().filter(|&width| width > 0).scan(0, section).collect()
    }

    /// What is held of a small tensor's first axis.
    pub fn of(self, tensor: &Tensor) -> Result<Tensor> {
        let indices = self.ranges().into_iter().flatten().map(|index| index as u32);
        Ok(tensor.index_select(&Tensor::from_iter(indices, tensor.device())?, 0)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_head_counts_once_and_lies_with_its_key_head() {
        for (count, key_heads, group) in (1..10).flat_map(|a| (1..10).flat_map(move |b| (1..5).map(move |c| (a, b, c))))
        {
            let dealt: Vec<_> =
                (0..count).map(|index| Seat { index, count }.deal_heads(key_heads * group, key_heads)).collect();
            let counted = dealt.iter().filter(|[queries, _]| queries.weight() == 1.0);
            assert!(counted.flat_map(|[queries, _]| queries.range()).eq(0..key_heads * group));
            for [queries, keys] in &dealt {
                assert!(queries.range().all(|head| keys.range().contains(&(head / group))));
                assert!((1..=dealt[0][1].len()).contains(&keys.len()) && queries.len().is_multiple_of(keys.len()));
            }
        }
    }

    #[test]
    fn channels_are_cut_between_groups() {
        let cuts = |channels| [0, 1, 2, 3].map(|index| Seat { index, count: 4 }.deal_channels(channels).range());
        assert_eq!(cuts(896), [0..256, 256..512, 512..768, 768..896]);
        assert_eq!(cuts(192), [0..64, 64..96, 96..160, 160..192]);
    }
}
