//! Device memory: buffers that last, and scratch for a step's activations.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use candle_core::{Error, Result};

use super::abi::Address;
use super::driver::{ALIGNMENT, Driver};
use super::lock;

/// The least that scratch grows by.
const CHUNK_BYTES: usize = 8 << 20;

pub struct Memory {
    pub driver: Box<dyn Driver>,
    /// Buffers that have been dropped, but that queued launches may still use.
    retired: Mutex<Vec<Address>>,
}

pub struct Buffer {
    pub address: Address,
    memory: Arc<Memory>,
}

impl Memory {
    pub fn new(driver: impl Driver) -> Arc<Self> {
        Arc::new(Self { driver: Box::new(driver), retired: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let no_room = |error| Error::msg(format!("can't take {} MiB of the GPU's memory: {error}", bytes >> 20));
        Ok(Buffer { address: self.driver.allocate(bytes.max(1)).map_err(no_room)?, memory: Arc::clone(self) })
    }

    pub fn upload<T: bytemuck::Pod>(self: &Arc<Self>, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.driver.upload(buffer.address, bytemuck::cast_slice(values))?;
        Ok(buffer)
    }

    /// Only for when no launch is queued.
    pub fn free_retired(&self) {
        lock(&self.retired).drain(..).for_each(|address| self.driver.free(address));
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.free_retired();
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.memory.retired).push(self.address);
    }
}

/// The address of a buffer, or null.
pub fn address_of(buffer: &Option<Buffer>) -> Address {
    buffer.as_ref().map(|buffer| buffer.address).unwrap_or_default()
}

/// Lends the lowest free range that fits. All of it comes back between steps, so like steps get like addresses, and
/// can share a graph. Launches run in order, so a range may be lent again as soon as its last use has been queued.
pub struct Scratch {
    memory: Arc<Memory>,
    chunks: Mutex<Vec<Buffer>>,
    /// Lengths, by the chunk and the address where they start.
    free: Mutex<BTreeMap<(usize, Address), usize>>,
}

pub struct Loan {
    pub address: Address,
    chunk: usize,
    bytes: usize,
    lender: Arc<Scratch>,
}

impl Scratch {
    pub fn new(memory: Arc<Memory>) -> Arc<Self> {
        Arc::new(Self { memory, chunks: Mutex::default(), free: Mutex::default() })
    }

    pub fn lend(self: &Arc<Self>, bytes: usize) -> Result<Loan> {
        let (bytes, mut free) = (bytes.max(1).next_multiple_of(ALIGNMENT), lock(&self.free));
        let found = free.extract_if(.., |_, &mut len| len >= bytes).next();
        let ((chunk, address), len) = match found {
            Some(range) => range,
            None => self.grow(bytes.max(CHUNK_BYTES))?,
        };
        if len > bytes {
            free.insert((chunk, address.skip::<u8>(bytes)), len - bytes);
        }
        Ok(Loan { address, chunk, bytes, lender: Arc::clone(self) })
    }

    fn grow(&self, bytes: usize) -> Result<((usize, Address), usize)> {
        let (chunk, mut chunks) = (self.memory.allocate(bytes)?, lock(&self.chunks));
        let start = (chunks.len(), chunk.address);
        chunks.push(chunk);
        Ok((start, bytes))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (mut free, start) = (lock(&self.lender.free), (self.chunk, self.address));
        let len = self.bytes + free.remove(&(self.chunk, self.address.skip::<u8>(self.bytes))).unwrap_or(0);
        match free.range_mut(..start).next_back() {
            Some((&(chunk, address), before)) if (chunk, address.skip::<u8>(*before)) == start => *before += len,
            _ => drop(free.insert(start, len)),
        }
    }
}
