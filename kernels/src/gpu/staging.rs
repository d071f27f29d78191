//! The values that change from step to step, gathered on the host and uploaded together.
//!
//! None of them is among a launch's arguments, and lists are padded, so steps of about one size have the same launches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, TensorId, bail};

use super::abi::{Address, Plain, align};
use super::driver::Driver;
use super::memory::{Buffer, Memory};
use crate::LATE_TOKENS;

/// Room for a whole step of image rows, in the widest model.
const AREA_BYTES: usize = 96 << 20;

/// The size that a list or a number of rows is padded to.
pub fn bucket(count: usize) -> usize {
    match count {
        0..=32 => count.next_power_of_two(),
        33..=256 => count.next_multiple_of(32),
        _ => count.next_multiple_of(256),
    }
}

/// The token that an id stands for, once the step before has chosen it.
pub fn resolve(id: u32, late_tokens: &[u32]) -> u32 {
    *id.checked_sub(LATE_TOKENS).and_then(|late| late_tokens.get(late as usize)).unwrap_or(&id)
}

#[derive(Clone, Copy, Default)]
pub struct Staged {
    pub address: Address,
    pub count: usize,
}

/// Names what is staged once in a step, however many layers ask for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    Count(usize),
    Tensor(TensorId),
    Pages { batch: u64, windowed: bool },
    Places { batch: u64, windowed: bool, run: usize },
    QueryTiles { batch: u64, windowed: bool, pooled: bool, span_rows: (usize, usize), tile_rows: usize },
    Chains { batch: u64, run: usize },
}

pub struct Area {
    buffer: Buffer,
    bytes: Vec<u8>,
}

pub struct Staging {
    /// For lists that launches point to.
    pub padded: Area,
    /// For lists of any length, which only other lists point to, so that their lengths move nothing.
    pub loose: Area,
    pub known: HashMap<Key, Staged>,
    /// Where token ids lie in `padded`, and what they must be below.
    tokens: Vec<(Range<usize>, usize)>,
}

impl Area {
    fn new(memory: &Arc<Memory>) -> Result<Self> {
        Ok(Self { buffer: memory.allocate(AREA_BYTES)?, bytes: Vec::new() })
    }

    pub fn push<T: Plain>(&mut self, values: impl IntoIterator<Item = T>) -> Result<Address> {
        self.append(|bytes| values.into_iter().for_each(|value| value.put(bytes)))
    }

    /// The quick way, for long lists of numbers. Pads them with zeros to `len`.
    pub fn push_numbers<T: bytemuck::Pod>(&mut self, values: &[T], len: usize) -> Result<Address> {
        self.append(|bytes| {
            let end = bytes.len() + len * size_of::<T>();
            bytes.extend_from_slice(bytemuck::cast_slice(values));
            bytes.resize(end, 0);
        })
    }

    fn append(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Result<Address> {
        align(&mut self.bytes, 16);
        let address = self.buffer.address.skip::<u8>(self.bytes.len());
        write(&mut self.bytes);
        if self.bytes.len() > AREA_BYTES {
            bail!("a step has more than {} MiB to upload", AREA_BYTES >> 20);
        }
        Ok(address)
    }
}

impl Staging {
    pub fn new(memory: &Arc<Memory>) -> Result<Self> {
        Ok(Self { padded: Area::new(memory)?, loose: Area::new(memory)?, known: HashMap::new(), tokens: Vec::new() })
    }

    pub fn push_tokens(&mut self, ids: &[u32], limit: usize) -> Result<Address> {
        let address = self.padded.push_numbers(ids, bucket(ids.len()))?;
        let start = (address.0 - self.padded.buffer.address.0) as usize;
        self.tokens.push((start..start + size_of_val(ids), limit));
        Ok(address)
    }

    pub fn upload(&mut self, driver: &dyn Driver, late_tokens: &[u32]) -> Result<()> {
        for (place, limit) in &self.tokens {
            for bytes in self.padded.bytes[place.clone()].as_chunks_mut().0 {
                let id = resolve(u32::from_le_bytes(*bytes), late_tokens);
                if id as usize >= *limit {
                    bail!("token {id} is outside a vocabulary of {limit}");
                }
                *bytes = id.to_le_bytes();
            }
        }
        let mut areas = [&self.padded, &self.loose].into_iter().filter(|area| !area.bytes.is_empty());
        areas.try_for_each(|area| driver.upload(area.buffer.address, &area.bytes))
    }

    pub fn clear(&mut self) {
        self.padded.bytes.clear();
        self.loose.bytes.clear();
        self.known.clear();
        self.tokens.clear();
    }
}
