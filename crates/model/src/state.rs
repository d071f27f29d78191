//! What a model's layers keep of the sequences that pass through them.

use candle_core::Result;
use tallow_kernels::{Backend, Capacity, KvCache, KvShape, LatentCache, LatentShape, Slots};

/// A declaration of state that a layer needs. A layer may make several.
#[derive(Clone, Copy, Debug)]
pub enum LayerState {
    /// Keys and values for every position, in pages that the scheduler deals out.
    Pages(KvShape),
    /// Keys and values for this many of the latest positions, in pages that are given back as the window moves on.
    Window(KvShape, usize),
    /// Latent vectors, in either kind of page or both.
    Latents(LatentShape),
    /// This many floats, whatever the length of the sequence.
    Slot(usize),
}

impl LayerState {
    /// Whether both go into the same list of a [`State`].
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        use LayerState::*;
        matches!(
            (self, other),
            (Pages(_) | Window(..), Pages(_) | Window(..)) | (Latents(_), Latents(_)) | (Slot(_), Slot(_))
        )
    }
}

/// The memory behind a model's [`LayerState`]s, for all sequences.
#[derive(Default)]
pub struct State {
    pub(crate) caches: Vec<Box<dyn KvCache>>,
    pub(crate) latents: Vec<Box<dyn LatentCache>>,
    pub(crate) slots: Vec<Box<dyn Slots>>,
    /// In place of those, if the model is split. A page or a slot has the same number on every rank.
    pub(crate) of_ranks: Vec<State>,
}

impl State {
    pub fn new(backend: &dyn Backend, layers: &[LayerState], capacity: Capacity) -> Result<Self> {
        let mut state = Self::default();
        for layer in layers {
            match *layer {
                LayerState::Pages(shape) => state.caches.push(backend.kv_cache(shape, None, capacity)?),
                LayerState::Window(shape, window) => {
                    state.caches.push(backend.kv_cache(shape, Some(window), capacity)?)
                }
                LayerState::Latents(shape) => state.latents.push(backend.latent_cache(shape, capacity)?),
                LayerState::Slot(len) => state.slots.push(backend.slots(len, capacity)?),
            }
        }
        Ok(state)
    }
}

/// What one of each kind of memory takes, across all layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub page_bytes: usize,
    pub window_page_bytes: usize,
    pub slot_bytes: usize,
    /// The longest window of any layer.
    pub window: Option<usize>,
}

impl Footprint {
    pub fn of(layers: &[LayerState]) -> Self {
        layers.iter().fold(Self::default(), |sum, layer| {
            let ((page, window_page), slot, window) = match *layer {
                LayerState::Pages(shape) => ((shape.page_bytes(), 0), 0, None),
                LayerState::Window(shape, window) => ((0, shape.page_bytes()), 0, Some(window)),
                LayerState::Latents(shape) => (shape.page_bytes(), 0, shape.window),
                LayerState::Slot(len) => ((0, 0), len * size_of::<f32>(), None),
            };
            Self {
                page_bytes: sum.page_bytes + page,
                window_page_bytes: sum.window_page_bytes + window_page,
                slot_bytes: sum.slot_bytes + slot,
                window: sum.window.max(window),
            }
        })
    }

    pub fn bytes(&self, Capacity { pages, window_pages, slots }: Capacity) -> u64 {
        let kinds = [(pages, self.page_bytes), (window_pages, self.window_page_bytes), (slots, self.slot_bytes)];
        kinds.iter().fold(0, |sum: u64, &(count, each)| sum.saturating_add((count as u64).saturating_mul(each as u64)))
    }
}
