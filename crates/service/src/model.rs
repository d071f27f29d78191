//! A model with all that it takes to answer: weights, tokenizer, template and defaults.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tallow_chat::{ChatFormat, OutputFormat, Sampling};
use tallow_engine::{Engine, Glossary, Speculation};
use tallow_kernels::{Backend, Bits, Device};
use tallow_model::{Footprint, LoadOptions, Model, Placement, Tower};

use crate::sight::{self, Sight};
use crate::{Card, JsonSupport, TextSide};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Checkpoint(#[from] tallow_model::Error),
    #[error("{}: {problem}", path.display())]
    Settings { path: PathBuf, problem: String },
}

/// A model in memory, waiting for its share of the KV budget.
pub struct Loaded {
    model: Box<dyn Model>,
    draft: Option<(Box<dyn Model>, Glossary)>,
    backend: Arc<dyn Backend>,
    card: Card,
    text: TextSide,
    tower: Option<Arc<dyn Tower>>,
    image_cache_bytes: u64,
}

#[derive(Clone)]
pub struct ServedModel {
    pub card: Card,
    /// When it was loaded, in seconds since 1970.
    pub created: i64,
    pub(crate) runner: Arc<Runner>,
}

/// What a model shares with its profiles.
pub(crate) struct Runner {
    pub format: ChatFormat,
    pub sampling: Sampling,
    pub engine: Engine,
    pub sight: Option<Sight>,
}

impl Loaded {
    /// `progress` is told the bytes read so far, and in all.
    pub fn new(
        card: Card,
        folder: &Path,
        backend: Arc<dyn Backend>,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Self, LoadError> {
        Self::placed(card, folder, backend, &Placement::default(), progress)
    }

    /// The same, across ranks or with experts on the host.
    pub fn placed(
        card: Card,
        folder: &Path,
        backend: Arc<dyn Backend>,
        placement: &Placement,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Self, LoadError> {
        let options = LoadOptions { progress: Some(progress), placement: Some(placement), ..card.load_options() };
        // What is quick to check comes first, so that its errors don't wait for the weights.
        let checkpoint = tallow_model::Checkpoint::open(folder, backend.as_ref(), options)?;
        if card.quantize.is_some() && checkpoint.is_quantized() {
            tracing::info!("{} is already quantized, and stays as it is", card.id);
        }
        let text = TextSide::read(&card, folder)?;
        let mut loaded = Self::around(checkpoint.load()?, card, text, backend)?;
        // With threads of its own, a step never queues behind one of the tower's long operations.
        let host = Device::cpu().open(rayon::current_num_threads()).map_err(tallow_model::Error::from)?;
        match tallow_model::load_tower(folder, host.as_ref(), loaded.card.load_options()) {
            Ok(tower) => loaded.tower = tower.map(Arc::from),
            // Quantizers often leave out the processor's files, and the text model is whole without them.
            Err(error) => tracing::warn!("{} will take no images: {error}", loaded.card.id),
        }
        Ok(loaded)
    }

    /// Adds the draft model in `folder`.
    pub fn with_draft(self, folder: &Path) -> Result<Self, LoadError> {
        let theirs = TextSide::read(&Card::default(), folder)?.format.vocabulary;
        let options = LoadOptions { quantize: Some(Bits::Four), float_vocabulary: false, ..self.card.load_options() };
        let draft = tallow_model::load(folder, self.backend.as_ref(), options)?;
        let [ours, theirs] =
            [(&self.model, &self.text.format.vocabulary), (&draft, &theirs)].map(|(model, vocabulary)| {
                Vec::from_iter((0..model.vocab_size() as u32).map(|token| vocabulary.spelling(token)))
            });
        Ok(Self { draft: Some((draft, Glossary::new(&ours, &theirs))), ..self })
    }

    /// For a model that is already in memory.
    pub fn around(
        model: Box<dyn Model>,
        card: Card,
        text: TextSide,
        backend: Arc<dyn Backend>,
    ) -> Result<Self, LoadError> {
        let (needed, rows) = (text.format.vocabulary.plain_size(), model.vocab_size());
        if needed > rows {
            let problem = format!("tokenizer.json has {needed} tokens, and the model only {rows}");
            return Err(LoadError::Settings { path: card.source.into(), problem });
        }
        Ok(Self { model, draft: None, backend, card, text, tower: None, image_cache_bytes: sight::MAX_CACHE_BYTES })
    }

    pub fn footprint(&self) -> Footprint {
        Footprint::of(&self.model.layer_states())
    }

    /// Sets aside a little of `budget` for encoded images, if the model takes any, and returns how much.
    pub fn take_image_cache(&mut self, budget: u64) -> u64 {
        self.image_cache_bytes = if self.tower.is_some() { sight::cache_bytes_within(budget) } else { 0 };
        self.image_cache_bytes
    }

    /// See [`tallow_engine::rehearse`].
    pub fn rehearse(&self) -> Result<(), tallow_engine::Error> {
        let mut models = self.draft.iter().map(|(draft, _)| draft).chain([&self.model]);
        models.try_for_each(|model| tallow_engine::rehearse(model.as_ref(), self.backend.as_ref()))
    }

    pub fn serve(self, cache_tokens: usize) -> Result<ServedModel, tallow_engine::Error> {
        let Self { model, draft, backend, card, text: TextSide { format, sampling }, tower, image_cache_bytes } = self;
        let created = tallow_ledger::now();
        let (draft, glossary) = draft.unzip();
        let speculation = Speculation { model: draft, glossary, tokens: card.draft_tokens };
        let engine = Engine::start_with(model, backend.as_ref(), cache_tokens, speculation)?;
        let sight = tower.map(|tower| Sight::start(tower, card.id.clone(), image_cache_bytes)).transpose();
        let sight = sight.map_err(|error| tallow_engine::Error::Failed(error.to_string()))?;
        Ok(ServedModel { card, created, runner: Arc::new(Runner { format, sampling, engine, sight }) })
    }
}

impl ServedModel {
    /// The same weights and cache under another card, such as a profile's.
    pub fn with_card(&self, card: Card) -> Self {
        Self { card, created: self.created, runner: Arc::clone(&self.runner) }
    }

    pub fn format(&self) -> &ChatFormat {
        &self.runner.format
    }

    /// The card's gate, which outranks anything else that is wrong with a request's values.
    pub fn check_format(&self, format: &OutputFormat) -> tallow_chat::Result<()> {
        let refused = match (self.card.response_format, format) {
            (JsonSupport::None, OutputFormat::JsonObject | OutputFormat::JsonSchema { .. }) => "response_format",
            (JsonSupport::JsonObject, OutputFormat::JsonSchema { .. }) => {
                "response_format json_schema; use json_object"
            }
            _ => return Ok(()),
        };
        Err(tallow_chat::Error::invalid(format!("{} does not accept {refused}", self.card.id)))
    }

    /// Whether it takes images.
    pub fn sees(&self) -> bool {
        self.runner.sight.is_some()
    }

    pub fn context_length(&self) -> usize {
        self.runner.engine.context_length()
    }
}
