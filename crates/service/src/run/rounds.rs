//! What web search adds to a run. Each search and each further round is reserved before it starts.

use tallow_chat::{Error, ErrorKind, Event, Result};

use super::{Run, Sender};
use crate::prepare::from_engine;

impl Run {
    async fn search(&mut self, id: String, query: String, sender: &Sender) -> Result<()> {
        if self.research.as_ref().is_some_and(|research| research.may_search()) {
            self.bill.reserve_search().await?;
        }
        self.send(Event::Searching { id: id.clone(), query: query.clone() }, sender);
        let Some(research) = &mut self.research else { return Ok(()) };
        let search = research.search(id, query).await;
        if search.outcome.is_ok() {
            self.earlier.searches += 1;
            self.bill.count_search();
        }
        self.send(Event::Searched(search), sender);
        Ok(())
    }

    /// Runs the searches that the last round asked for, and then a round that reads them. False if the output limit
    /// or the context leaves no room for one.
    pub(super) async fn begin_round(&mut self, sender: &Sender) -> Result<bool> {
        let Some(research) = &mut self.research else { return Ok(false) };
        let Some(max_tokens) = research.tokens_left(self.earlier, self.answer.usage) else { return Ok(false) };
        let before = (self.earlier.searches, self.bill.searches);
        for (id, query) in std::mem::take(&mut research.asked) {
            self.search(id, query, sender).await?;
        }
        let Some(research) = &self.research else { return Ok(false) };
        let (prepare, model) = (research.next_round(max_tokens), research.model.clone());
        let (job, answer) = match tokio::task::spawn_blocking(prepare).await.map_err(Error::internal)? {
            Err(Error { kind: ErrorKind::PromptTooLong, .. }) => {
                // Only now is it known that the results don't fit, and what the model can't read is not charged.
                (self.earlier.searches, self.bill.searches) = before;
                return Ok(false);
            }
            prepared => prepared?,
        };
        self.bill.reserve_round(job.prompt.len()).await?;
        self.generation = model.runner.engine.submit(job).map_err(from_engine)?;
        (self.earlier, self.answer) = (self.earlier + self.answer.usage, answer);
        Ok(true)
    }

    pub(super) fn cite_before(&mut self, event: &Event, sender: &Sender) {
        if let Some(cited) = self.research.as_mut().and_then(|research| research.follow(event)) {
            drop(sender.send(cited));
        }
    }
}
