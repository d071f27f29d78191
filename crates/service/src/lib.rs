//! A request's life, without HTTP: who is asking, which model answers, what it costs, and the run from conversation
//! to events.

mod account;
mod attachments;
mod authenticate;
mod bill;
mod card;
mod conversations;
mod metrics;
mod model;
mod prepare;
mod research;
mod run;
mod shares;
mod shelves;
mod sight;
mod start;
mod text_side;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use account::Tenant;
pub use account::{Account, Bucket, Role};
use attachments::Attachments;
pub use bill::{Ids, from_ledger};
pub use card::{Card, JsonSupport, Metering};
use conversations::Conversations;
use metrics::Metrics;
pub use model::{LoadError, Loaded, ServedModel};
pub use run::Events;
pub use shares::{Share, Shares};
use tallow_chat::{Error, ErrorKind, Result};
pub use tallow_ledger::Ledger;
pub use tallow_media::FileReader;
pub use tallow_web::{Fetcher, Searcher};
pub use text_side::TextSide;
use tokio::sync::{Semaphore, watch};

#[derive(Clone, Copy)]
pub struct Limits {
    /// For an account that has no limit of its own.
    pub requests_per_minute: u32,
    /// Requests that may be queued or running at once.
    pub requests: u32,
    /// The same, for one account, which never gets more than half.
    pub account_requests: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { requests_per_minute: 120, requests: 2048, account_requests: 256 }
    }
}

pub struct Service {
    pub ledger: Ledger,
    /// Hashes compare in constant time.
    owner_key: Option<blake3::Hash>,
    limits: Limits,
    models: OnceLock<Vec<ServedModel>>,
    metrics: Metrics,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    places: Arc<Semaphore>,
    conversations: Arc<Conversations>,
    attachments: Attachments,
    searcher: Option<Arc<Searcher>>,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    Draining,
    CutOff,
}

impl Service {
    /// The service refuses requests until [`Self::open`] gives it models.
    pub fn new(ledger: Ledger, owner_key: Option<&str>, limits: Limits) -> Self {
        Self {
            ledger,
            owner_key: owner_key.map(|key| blake3::hash(key.as_bytes())),
            limits,
            models: OnceLock::new(),
            metrics: Metrics::default(),
            tenants: Mutex::default(),
            places: Arc::new(Semaphore::new(limits.requests as usize)),
            conversations: Arc::default(),
            attachments: Attachments::new(FileReader::new("tallow"), Fetcher::new(&[])),
            searcher: None,
            phase: watch::Sender::new(Phase::Serving),
        }
    }

    /// Without this, files are parsed by the `tallow` on the path, and only public hosts are asked for images.
    pub fn with_attachments(self, files: FileReader, images: Fetcher) -> Self {
        Self { attachments: Attachments::new(files, images), ..self }
    }

    pub fn with_search(self, searcher: Option<Searcher>) -> Self {
        Self { searcher: searcher.map(Arc::new), ..self }
    }

    pub fn searches(&self) -> bool {
        self.searcher.is_some()
    }

    /// An account's default is the first model that it may use. Only the first call has an effect.
    pub fn open(&self, models: Vec<ServedModel>) {
        // Their series are there, at zero, before any request.
        models.iter().for_each(|model| drop(self.metrics.of(&model.card.id)));
        self.models.get_or_init(|| models);
    }

    /// Refuses new requests from now on. Those under way go on.
    pub fn drain(&self) {
        self.phase.send_replace(Phase::Draining);
    }

    /// Ends the requests under way with an error, and at no charge.
    pub fn cut_off(&self) {
        self.phase.send_replace(Phase::CutOff);
    }

    /// Waits until every request has been settled and its events dropped, and then closes the ledger.
    pub async fn close(&self) {
        drop(self.places.acquire_many(self.limits.requests).await);
        self.ledger.close().await;
    }

    pub fn check_ready(&self) -> Result<()> {
        if *self.phase.borrow() != Phase::Serving {
            return Err(shutting_down());
        }
        match self.all_models()?.iter().all(|model| model.runner.engine.is_running()) {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Overloaded, "a model's engine has stopped")),
        }
    }

    /// In OpenMetrics' text format.
    pub fn metrics(&self) -> Result<String> {
        self.metrics.text(self.models.get().map_or(&[], Vec::as_slice)).map_err(Error::internal)
    }

    /// The models that an account may use. Once any is metered, the others are the owner's alone.
    pub fn models(&self, account: &Account) -> Result<impl Iterator<Item = &ServedModel>> {
        let models = self.all_models()?;
        let sees_all = account.role == Role::Owner || !models.iter().any(|model| model.card.is_metered());
        Ok(models.iter().filter(move |model| sees_all || model.card.is_metered()))
    }

    /// Finds a model by id or alias, or gives the default.
    pub fn model(&self, account: &Account, name: Option<&str>) -> Result<&ServedModel> {
        let found = self.models(account)?.find(|model| name.is_none_or(|name| model.card.answers_to(name)));
        found.ok_or_else(|| Error::invalid(format!("unknown model: {}", name.unwrap_or_default())))
    }

    fn all_models(&self) -> Result<&Vec<ServedModel>> {
        self.models.get().ok_or_else(|| Error::new(ErrorKind::Overloaded, "models are still loading"))
    }
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::Overloaded, "the server is shutting down")
}
