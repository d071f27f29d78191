//! From a request to its run, or to its count of tokens.

use std::sync::Arc;
use std::time::Instant;

use tallow_chat::{Error, ErrorKind, Request, Result, Shape, Usage};
use tallow_ledger::Tokens;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::attachments::{self, Lease};
use crate::bill::Bill;
use crate::research::{self, Research};
use crate::run::{Places, Run};
use crate::{Account, Events, Ids, ServedModel, Service, prepare};

impl Service {
    /// Checks a request, reserves its cost and starts it. This blocks, so call it through `spawn_blocking`, where it
    /// also can't be cancelled half way.
    pub fn start(&self, account: &Account, model: &ServedModel, mut request: Request, ids: Ids) -> Result<Events> {
        let (scope, runtime, arrival) = (account.tenant.scope, Handle::current(), Instant::now());
        let (shape, lease) = self.complete(account, model, &mut request)?;
        let (job, answer) = prepare::job(scope, model, &request, shape)?;
        let research =
            self.searcher.as_ref().and_then(|searcher| Research::new(searcher, model, scope, &request, job.max_tokens));
        let most = Tokens {
            prompt_tokens: job.prompt.len() as i64,
            cached_tokens: 0,
            completion_tokens: job.max_tokens as i64,
        };
        let bill = runtime.block_on(Bill::open(&self.ledger, account, &model.card, ids, most))?;

        let submit = |places| {
            lease.iter().try_for_each(|lease| self.attachments.try_images(scope, lease))?;
            Ok((places, model.runner.engine.submit(job).map_err(prepare::from_engine)?))
        };
        match self.take_places(account).and_then(submit) {
            Ok((places, generation)) => {
                let (keeper, meters) =
                    (self.conversations.keeper(scope, request), Arc::new(self.metrics.of(&model.card.id)));
                let run = Run {
                    generation,
                    answer,
                    earlier: Usage::default(),
                    bill,
                    research,
                    keeper,
                    meters,
                    arrival,
                    _images: lease.map(|lease| lease.held_bytes),
                };
                Ok(run.spawn(places, self.phase.subscribe()))
            }
            Err(refusal) => {
                runtime.block_on(bill.cancel());
                Err(refusal)
            }
        }
    }

    /// The prompt that [`Self::start`] would run, even if it is somewhat too long to. It blocks in the same way.
    pub fn tokenize(&self, account: &Account, model: &ServedModel, mut request: Request) -> Result<Vec<u32>> {
        let _lease = self.complete(account, model, &mut request)?;
        Ok(prepare::prompt(model, &request)?.tokens)
    }

    /// Checks a request, and fills in all that its prompt is made of. What is slow to read comes last.
    fn complete(
        &self,
        account: &Account,
        model: &ServedModel,
        request: &mut Request,
    ) -> Result<(Shape, Option<Lease>)> {
        model.check_format(&request.format)?;
        self.conversations.recall(account.tenant.scope, request)?;
        research::offer(request, self.searches())?;
        let shape = prepare::check(account.tenant.scope, model, request)?;
        attachments::check(model, request)?;
        Ok((shape, Handle::current().block_on(self.attachments.read(account.tenant.scope, request))?))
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
