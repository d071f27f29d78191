//! What a model may ask of a device.

use std::sync::Arc;

use candle_core::{Device, Result};

use crate::{
    Accelerator, Experts, FeedForward, GatedMlp, ImageOps, KvCache, KvShape, LatentCache, LatentShape, Linear,
    Projection, Routing, RowOps, Slots,
};

/// Makes operations that own their weights, rearranged once for the device, and the memory that sequences live in.
pub trait Backend: Send + Sync {
    /// Where a layer's constants should be.
    fn device(&self) -> &Device;

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }

    /// Projections of one input, their outputs side by side. They may differ in format.
    fn linear(&self, parts: Vec<Projection>) -> Result<Box<dyn Linear>>;

    /// A block-diagonal matrix: projections of one size, each of its own part of the input.
    fn blockwise(&self, blocks: Vec<Projection>) -> Result<Box<dyn FeedForward>>;

    fn mlp(&self, mlp: GatedMlp) -> Result<Box<dyn FeedForward>>;

    /// MLPs of one size, of which `routing` picks a few for each row.
    fn experts(&self, experts: Vec<GatedMlp>, routing: Routing) -> Result<Box<dyn Experts>>;

    fn row_ops(&self) -> Arc<dyn RowOps>;

    fn image_ops(&self) -> Arc<dyn ImageOps> {
        Arc::new(crate::reference::rows::Ops)
    }

    /// One attention layer's keys and values. With a `window`, they lie in the spans' window pages.
    fn kv_cache(&self, shape: KvShape, window: Option<usize>, capacity: Capacity) -> Result<Box<dyn KvCache>>;

    fn latent_cache(&self, shape: LatentShape, capacity: Capacity) -> Result<Box<dyn LatentCache>>;

    /// Slots of `len` floats each.
    fn slots(&self, len: usize, capacity: Capacity) -> Result<Box<dyn Slots>>;
}

/// How much of each kind of memory there is for all sequences together. Every layer has its share of each page or slot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub pages: usize,
    pub window_pages: usize,
    pub slots: usize,
}

impl Capacity {
    pub fn of_each(count: usize) -> Self {
        Self { pages: count, window_pages: count, slots: count }
    }

    pub(crate) fn pages_for(self, window: Option<usize>) -> usize {
        if window.is_some() { self.window_pages } else { self.pages }
    }
}
