//! What a family builds itself from: the config, and weights by name in whatever format they came.

mod invented;
mod rounded;
mod settings;
mod tensors;

use std::path::Path;

pub use invented::invent_matrix;
use rounded::Rounder;
pub use settings::Settings;
use tallow_kernels::{Backend, Bits};

use crate::checkpoint::{Format, Shards};
use crate::layers::Rotary;
use crate::{LayerState, Result};

#[derive(Default)]
pub struct LoadOptions<'a> {
    /// Quantizes a float checkpoint while loading it. A quantized checkpoint stays as it is.
    pub quantize: Option<Bits>,
    /// A folder in which to keep what that gives, for the next time.
    pub cache: Option<&'a Path>,
    /// Keeps a quantized model's float embedding and head as they are, and not at 8 bits.
    pub float_vocabulary: bool,
    /// Called with the bytes read so far, and in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

pub struct Loader<'a> {
    pub backend: &'a dyn Backend,
    pub settings: Settings,
    /// What the layers loaded so far keep of a sequence.
    pub states: Vec<LayerState>,
    /// The distinct rotations that they use.
    pub rotaries: Vec<Rotary>,
    /// About how much memory their weights take.
    pub weight_bytes: u64,
    pub lookup_bytes: u64,
    format: Format,
    shards: Shards,
    rounder: Rounder,
    options: LoadOptions<'a>,
    contents: Contents,
}

/// Where weights come from. Every tensor's name, type and shape are checked in any case.
#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Read,
    /// Matrices are `Unread`, and the rest ones.
    Skip,
    Invent,
}

impl<'a> Loader<'a> {
    pub fn open(
        folder: &Path,
        backend: &'a dyn Backend,
        mut options: LoadOptions<'a>,
        contents: Contents,
    ) -> Result<Self> {
        let settings = Settings::read(folder)?;
        let format = Format::read(folder, settings.get("quantization_config"))?;
        options.quantize.take_if(|_| format.is_quantized());
        let (shards, states, rotaries) = (Shards::open(folder, contents != Contents::Read)?, Vec::new(), Vec::new());
        let keeping = options.cache.zip(options.quantize).map(|(cache, bits)| Rounder::keeping(cache, folder, bits));
        Ok(Self {
            backend,
            settings,
            states,
            rotaries,
            weight_bytes: 0,
            lookup_bytes: 0,
            format,
            shards,
            rounder: keeping.unwrap_or_default(),
            options,
            contents,
        })
    }

    pub fn is_quantized(&self) -> bool {
        self.format.is_quantized()
    }

    /// Replaces parts of tensors' names, rule after rule. A rule that starts with `^` is for the start of a name.
    pub fn rename(&mut self, rules: &[(&str, &str)]) -> Result<()> {
        self.shards.rename(|name| {
            rules.iter().fold(name, |name, &(old, new)| match old.strip_prefix('^') {
                Some(start) if name.starts_with(start) => name.replacen(start, new, 1),
                None if name.contains(old) => name.replacen(old, new, 1),
                _ => name,
            })
        })
    }

    /// Excuses the tensors whose names start in one of these ways from being used.
    pub fn ignore(&mut self, starts: &[&str]) {
        self.shards.discard_all(|name| starts.iter().any(|start| name.starts_with(start)));
    }

    /// Fails if a tensor is left that `is_spare` doesn't excuse: the checkpoint is then not what we took it for.
    pub fn finish(&mut self, is_spare: impl Fn(&str) -> bool) -> Result<()> {
        self.shards.discard_all(is_spare);
        let mut unused = self.shards.unclaimed();
        let Some(first) = unused.next() else { return Ok(()) };
        Err(first
            .error(format!("has no place in the model that config.json describes ({} more have none)", unused.len())))
    }

    /// Asks for state, and returns its index among those of its kind in the [`crate::State`].
    pub fn declare(&mut self, state: LayerState) -> usize {
        let index = self.states.iter().filter(|other| other.is_like(&state)).count();
        self.states.push(state);
        index
    }

    /// Returns the index of a rotation's angles in each step. Layers that turn alike share them.
    pub fn declare_rotary(&mut self, rotary: Rotary) -> usize {
        self.rotaries.iter().position(|other| *other == rotary).unwrap_or_else(|| {
            self.rotaries.push(rotary);
            self.rotaries.len() - 1
        })
    }
}
