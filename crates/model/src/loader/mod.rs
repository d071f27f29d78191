//! What a family builds itself from: the config, and weights by name in whatever format they came.

mod invented;
mod matrices;
mod rounded;
mod settings;
mod tensors;

use std::path::Path;

pub use invented::invent_matrix;
pub use matrices::Cut;
use rounded::Rounder;
pub use settings::Settings;
use tallow_kernels::{Backend, Bits, Experts, GatedMlp, Rank, Ranks, Routing};

use crate::checkpoint::{Format, Shards, refuse_mlx};
use crate::layers::Rotary;
use crate::portion::Seat;
use crate::{LayerState, Placement, Result};

#[derive(Clone, Copy, Default)]
pub struct LoadOptions<'a> {
    /// Quantizes a float checkpoint while loading it. A quantized checkpoint stays as it is.
    pub quantize: Option<Bits>,
    /// A folder in which to keep what that gives, for the next time.
    pub cache: Option<&'a Path>,
    /// Keeps a quantized model's float embedding and head as they are, and not at 8 bits.
    pub float_vocabulary: bool,
    /// Called with the bytes read so far, and in all.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
    /// If it has ranks, the back end that is loaded on must be their first.
    pub placement: Option<&'a Placement>,
}

impl<'a> LoadOptions<'a> {
    pub(crate) fn ranks(&self) -> Option<&'a Ranks> {
        self.placement?.ranks.as_ref()
    }

    pub(crate) fn first_rank(&self) -> Option<&'a Rank> {
        self.ranks()?.members.first()
    }
}

pub struct Loader<'a> {
    pub backend: &'a dyn Backend,
    /// Present if the model is split.
    pub rank: Option<&'a Rank>,
    pub settings: Settings,
    /// What the layers loaded so far keep of a sequence.
    pub states: Vec<LayerState>,
    /// The distinct rotations that they use.
    pub rotaries: Vec<Rotary>,
    /// About how much memory their weights take.
    pub weight_bytes: u64,
    pub lookup_bytes: u64,
    pub expert_bytes: Vec<u64>,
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
        (backend, rank): (&'a dyn Backend, Option<&'a Rank>),
        mut options: LoadOptions<'a>,
        contents: Contents,
    ) -> Result<Self> {
        let settings = Settings::read(folder)?;
        let format = Format::read(folder, settings.get("quantization_config"))?;
        options.quantize.take_if(|_| format.is_quantized());
        let (shards, states, rotaries) = (Shards::open(folder, contents != Contents::Read)?, Vec::new(), Vec::new());
        refuse_mlx(&shards)?;
        let keeping =
            options.cache.zip(options.quantize).map(|(cache, bits)| Rounder::keeping(cache, folder, bits, rank));
        Ok(Self {
            backend,
            rank,
            settings,
            states,
            rotaries,
            weight_bytes: 0,
            lookup_bytes: 0,
            expert_bytes: Vec::new(),
            format,
            shards,
            rounder: keeping.unwrap_or_default(),
            options,
            contents,
        })
    }

    /// Whether the weights go to more than one back end.
    pub fn is_spread(&self) -> bool {
        self.options.placement.is_some_and(|placement| placement.ranks.is_some() || placement.host_experts.is_some())
    }

    pub fn seat(&self) -> Seat {
        self.rank.map_or(Seat { index: 0, count: 1 }, |rank| Seat { index: rank.index, count: rank.count })
    }

    /// Checks the tensors that `load` asks for, and leaves them to another rank.
    pub fn pass_over<T>(&mut self, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<()> {
        let before = (std::mem::replace(&mut self.contents, Contents::Skip), self.weight_bytes);
        let outcome = load(self);
        (self.contents, self.weight_bytes) = before;
        outcome.map(drop)
    }

    /// Loads a layer's routed experts on the device, or beside it if they are to stay in the host's memory.
    pub fn experts(
        &mut self,
        routing: Routing,
        read: impl FnOnce(&mut Self) -> Result<Vec<GatedMlp>>,
    ) -> Result<Box<dyn Experts>> {
        let (before, experts) = (self.weight_bytes, read(self)?);
        self.expert_bytes.push(self.weight_bytes - before);
        let host = self.options.placement.and_then(|placement| placement.host_experts.as_ref());
        Ok(match host.filter(|host| self.expert_bytes.len() <= host.layers).zip(self.backend.accelerator()) {
            Some((host, gpu)) => gpu.consult(host.cpu.experts(experts, routing)?),
            None => self.backend.experts(experts, routing)?,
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

    /// Forgets every tensor but those whose names start in one of these ways. Returns whether there are any.
    pub fn keep_only(&mut self, starts: &[&str]) -> bool {
        self.shards.discard_all(|name| !starts.iter().any(|start| name.starts_with(start)));
        self.shards.unclaimed().len() > 0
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
