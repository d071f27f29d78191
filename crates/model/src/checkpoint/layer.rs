//! What the formats of quantized layers have in common.

use candle_core::DType;
use tallow_kernels::{Bits, Grouped, Levels};

use super::entry::WORDS;
use super::{Entry, Format, Shards, Window};
use crate::{Error, Result};

/// A quantized matrix whose tensors have been claimed and checked, and not yet read.
pub struct Packed {
    pub form: Form,
    pub read: Box<ReadWindow>,
}

type ReadWindow = dyn Fn(&Window) -> Result<Grouped>;

impl Packed {
    pub fn new(levels: Levels, groups: usize, read: impl Fn(&Window) -> Result<Grouped> + 'static) -> Self {
        Self { form: Form::Grouped { levels, groups }, read: Box::new(read) }
    }
}

/// How a matrix is held.
#[derive(Clone, Copy)]
pub enum Form {
    Float(DType),
    Grouped { levels: Levels, groups: usize },
}

impl Form {
    /// For `inputs` of a matrix's `total`.
    pub(crate) fn narrowed(self, inputs: usize, total: usize) -> Self {
        match self {
            Self::Grouped { levels, groups } => Self::Grouped { levels, groups: (groups * inputs).div_ceil(total) },
            float => float,
        }
    }

    /// About how much memory a matrix takes once loaded.
    pub fn bytes(self, outputs: usize, inputs: usize) -> usize {
        match self {
            Self::Float(dtype) => outputs * inputs * dtype.size_in_bytes(),
            Self::Grouped { levels, groups } => {
                // The kernels pad each group.
                let inputs = if groups > 1 { groups * inputs.div_ceil(groups).next_multiple_of(32) } else { inputs };
                outputs * (4 * levels.bits().words(inputs) + groups * if levels == Levels::E4m3 { 4 } else { 2 })
            }
        }
    }
}

/// How a layer's inputs fall into groups.
pub enum Grouping {
    /// In order, so many at a time.
    Consecutive(usize),
    /// As a tensor says, into this many.
    Indexed(Entry, usize),
}

impl Grouping {
    pub fn group_of_input(&self, inputs: usize) -> Result<Vec<u32>> {
        let (index, groups) = match self {
            Self::Consecutive(size) => return Ok(Grouped::consecutive(inputs, *size)),
            Self::Indexed(index, groups) => (index, *groups),
        };
        let group_of_input: Vec<u32> = index.read()?;
        match group_of_input.iter().find(|&&group| group as usize >= groups) {
            Some(&group) => Err(index.error(format!("names group {}, of {groups}", group as i32))),
            None => Ok(group_of_input),
        }
    }
}

/// One quantized linear layer.
pub struct Layer<'a> {
    pub format: &'a Format,
    pub name: &'a str,
    /// Its name in the file, which is the likelier to be in the config.
    pub stored_name: String,
    pub outputs: usize,
    pub inputs: usize,
}

impl Layer<'_> {
    pub fn tensor(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }

    /// The group size that gives this layer `groups` groups. Names in the config only break ties, as they may
    /// not be the names in the file.
    fn group_size(&self, groups: usize) -> Result<usize> {
        let fits = |size: &usize| self.inputs.div_ceil(*size) == groups;
        let size = match self.format.rules.group_sizes.iter().copied().filter(fits).collect::<Vec<_>>()[..] {
            _ if groups == 1 => Some(self.inputs),
            [only] => Some(only),
            _ => self.format.rules.setting(&self.stored_name, |rule| rule.group_size.filter(fits)),
        };
        let problem = || format!("has {groups} groups for {} inputs, which its group_size doesn't give", self.inputs);
        size.ok_or_else(|| Error::tensor(&self.stored_name, problem()))
    }

    /// Whether `inputs` is this layer's number of inputs, padded to whole groups as some exporters do.
    pub fn is_padded_to(&self, inputs: usize) -> bool {
        self.format.rules.group_sizes.iter().any(|&size| self.inputs.next_multiple_of(size) == inputs)
    }

    /// By the index tensor if there is one or must be, and else in order.
    pub fn grouping(&self, shards: &mut Shards, index: &str, groups: usize) -> Result<Grouping> {
        let index = self.tensor(index);
        let is_reordered =
            groups > 1 && self.format.rules.setting(&self.stored_name, |rule| rule.reordered) == Some(true);
        Ok(match is_reordered || shards.has(&index) {
            true => Grouping::Indexed(shards.claim(&index, WORDS, &[self.inputs])?, groups),
            false => Grouping::Consecutive(self.group_size(groups)?),
        })
    }

    /// The width that explains the shape of a packed tensor.
    pub fn bits(&self, packed: &Entry, explains: impl Fn(Bits) -> bool) -> Result<Bits> {
        let (Self { outputs, inputs, .. }, shape) = (self, &packed.shape);
        let problem = || format!("has shape {shape:?}, which is not {outputs} x {inputs} weights of 3, 4 or 8 bits");
        Bits::ALL.into_iter().rfind(|&bits| explains(bits)).ok_or_else(|| packed.error(problem()))
    }
}
