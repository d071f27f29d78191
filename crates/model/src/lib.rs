//! Loads checkpoints and runs them. Knows nothing of text, requests or scheduling.

mod checkpoint;
mod error;
mod families;
mod layers;
mod loader;
mod portion;
mod state;
mod team;
mod vision;

use std::path::Path;

pub use checkpoint::{Form, MAX_HEADER_BYTES, read_json, read_text};
pub use error::{Error, Result};
use loader::{Contents, Loader};
pub use loader::{LoadOptions, invent_matrix};
pub use state::{Footprint, LayerState, State};
use tallow_kernels::{Backend, Batch, Capacity, Ranks, Reference, Rows};
use team::Team;
pub use team::{HostExperts, Placement};
pub use vision::{Picture, Tower, load_tower};

/// A model holds no sequence state: all of that is in the [`State`] that it is handed.
pub trait Model: Send + Sync {
    fn vocab_size(&self) -> usize;

    fn context_length(&self) -> usize;

    /// What each layer keeps of a sequence.
    fn layer_states(&self) -> Vec<LayerState>;

    fn new_state(&self, backend: &dyn Backend, capacity: Capacity) -> candle_core::Result<State> {
        State::new(backend, &self.layer_states(), capacity)
    }

    /// Computes the batch's tokens into `state`, and returns `[batch.logit_rows(), vocab_size]` logits.
    fn forward(&self, batch: &Batch, state: &mut State) -> candle_core::Result<Rows>;
}

/// A folder with a `config.json` and safetensors, whose headers have been read and whose family is known.
pub struct Checkpoint<'a> {
    /// One for each rank.
    loaders: Vec<Loader<'a>>,
    family: families::Load,
    ranks: Option<&'a Ranks>,
}

impl<'a> Checkpoint<'a> {
    pub fn open(folder: &Path, backend: &'a dyn Backend, options: LoadOptions<'a>) -> Result<Self> {
        Self::with(folder, backend, options, Contents::Read)
    }

    /// Makes the weights up, for timing. The files need hold only their headers.
    pub fn invent(folder: &Path, backend: &'a dyn Backend, options: LoadOptions<'a>) -> Result<Self> {
        Self::with(folder, backend, options, Contents::Invent)
    }

    fn with(folder: &Path, backend: &'a dyn Backend, options: LoadOptions<'a>, contents: Contents) -> Result<Self> {
        let (mut loaders, ranks) =
            (vec![Loader::open(folder, (backend, options.first_rank()), options, contents)?], options.ranks());
        for rank in ranks.iter().flat_map(|ranks| &ranks.members[1..]) {
            let quietly = LoadOptions { progress: None, ..options };
            loaders.push(Loader::open(folder, (rank.backend.as_ref(), Some(rank)), quietly, contents)?);
        }
        Ok(Self { family: families::find(&loaders[0].settings)?.1, loaders, ranks })
    }

    pub fn is_quantized(&self) -> bool {
        self.loaders[0].is_quantized()
    }

    pub fn load(mut self) -> Result<Box<dyn Model>> {
        let Some(ranks) = self.ranks else { return (self.family)(&mut self.loaders[0]) };
        let load = |mut loader| (self.family)(&mut loader).map_err(|error| candle_core::Error::Msg(error.to_string()));
        Ok(Box::new(Team { shares: ranks.alarm.watch(self.loaders, load)?, ranks: ranks.clone() }))
    }
}

/// Opens and loads a checkpoint in one go.
pub fn load<'a>(folder: &Path, backend: &'a dyn Backend, options: LoadOptions<'a>) -> Result<Box<dyn Model>> {
    Checkpoint::open(folder, backend, options)?.load()
}

/// What a checkpoint would come to if it were loaded: on the first rank, which holds the most, if it is split.
pub struct Outline {
    pub model_type: String,
    /// An estimate, for the CPU.
    pub weight_bytes: u64,
    /// Of those, an embedding that is not the head too, of which a step reads only a few rows.
    pub lookup_bytes: u64,
    /// Of the weights too, the routed experts of each layer that has some.
    pub expert_bytes: Vec<u64>,
    pub context_length: usize,
    pub footprint: Footprint,
}

impl Outline {
    /// What the experts of the first so many layers take.
    pub fn bytes_of_experts(&self, layers: usize) -> u64 {
        self.expert_bytes.iter().take(layers).sum()
    }
}

/// Goes through a load with only the config and the tensors' headers, which are all that the files need have.
/// It fails as loading would, unless the fault is in the values.
pub fn inspect(folder: &Path, options: LoadOptions) -> Result<Outline> {
    // The reference back end keeps weights as they come, so it doesn't notice that they were never read.
    let backend = Reference::new(candle_core::Device::Cpu);
    let mut loader = Loader::open(
        folder,
        (&backend, options.first_rank()),
        LoadOptions { progress: None, ..options },
        Contents::Skip,
    )?;
    let (model_type, family) = families::find(&loader.settings)?;
    let model = family(&mut loader)?;
    let (context_length, footprint) = (model.context_length(), Footprint::of(&model.layer_states()));
    Ok(Outline {
        model_type,
        weight_bytes: loader.weight_bytes,
        lookup_bytes: loader.lookup_bytes,
        expert_bytes: loader.expert_bytes,
        context_length,
        footprint,
    })
}
