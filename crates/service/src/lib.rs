//! A request's life, without HTTP: who is asking, which model answers, what it costs, and the run from conversation
//! to events.

mod account;
mod accounts;
mod bill;
mod card;
mod conversations;
mod metrics;
mod model;
mod prepare;
mod run;
mod text_side;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use account::Tenant;
pub use account::{Account, Bucket, Role};
use bill::Bill;
pub use bill::{Ids, from_ledger};
pub use card::{Card, JsonSupport, Metering};
use conversations::Conversations;
use metrics::Metrics;
pub use model::{LoadError, Loaded, ServedModel};
pub use run::Events;
use run::{Places, Run};
use tallow_chat::{Error, ErrorKind, Request, Result};
pub use tallow_ledger::Ledger;
use tallow_ledger::Tokens;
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
    conversations: Conversations,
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
            conversations: Conversations::default(),
            phase: watch::Sender::new(Phase::Serving),
        }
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

    /// Checks a request, reserves its cost and starts it. This blocks, so call it through `spawn_blocking`, where it
    /// also can't be cancelled half way.
    pub fn start(&self, account: &Account, model: &ServedModel, mut request: Request, ids: Ids) -> Result<Events> {
        let (scope, runtime) = (account.tenant.scope, tokio::runtime::Handle::current());
        self.conversations.recall(scope, &mut request)?;
        let (job, answer) = prepare::job(scope, model, &mut request)?;
        let most = Tokens {
            prompt_tokens: job.prompt.len() as i64,
            cached_tokens: 0,
            completion_tokens: job.max_tokens as i64,
        };
        let bill = runtime.block_on(Bill::open(&self.ledger, account, &model.card, ids, most))?;

        let submit = |places| Ok((places, model.runner.engine.submit(job).map_err(prepare::from_engine)?));
        match self.take_places(account).and_then(submit) {
            Ok((places, generation)) => {
                let (keeper, meters) =
                    (self.conversations.keeper(scope, request), Arc::new(self.metrics.of(&model.card.id)));
                Ok(Run { generation, answer, keeper, meters }.spawn(bill, places, self.phase.subscribe()))
            }
            Err(refusal) => {
                runtime.block_on(bill.cancel());
                Err(refusal)
            }
        }
    }

    /// The prompt that [`Self::start`] would run, even if it is too long to. It blocks in the same way.
    pub fn tokenize(&self, account: &Account, model: &ServedModel, mut request: Request) -> Result<Vec<u32>> {
        self.conversations.recall(account.tenant.scope, &mut request)?;
        prepare::check(model, &mut request)?;
        Ok(model.format().prompt(&request)?.tokens)
    }

    fn all_models(&self) -> Result<&Vec<ServedModel>> {
        self.models.get().ok_or_else(|| Error::new(ErrorKind::Overloaded, "models are still loading"))
    }

    fn take_places(&self, account: &Account) -> Result<Places> {
        self.check_ready()?;
        let take = |places: &Arc<Semaphore>, whose| {
            Arc::clone(places)
                .try_acquire_owned()
                .map_err(|_| Error::new(ErrorKind::Overloaded, format!("{whose} queue is full")))
        };
        Ok([take(&account.tenant.places, "this account's")?, take(&self.places, "the server's")?])
    }
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::Overloaded, "the server is shutting down")
}
