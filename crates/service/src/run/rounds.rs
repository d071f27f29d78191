//! What web search adds to a run. Each search and each further round is reserved before it starts.

use tallow_chat::{Error, ErrorKind, Event, Result};

use super::{Run, Sender};
use crate::prepare::from_engine;

impl Run {
    pub(super) async fn search(&mut self, id: String, query: String, sender: &Sender) -> Result<()> {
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

    /// False if the output limit or the context leaves no room for one.
    pub(super) async fn begin_round(&mut self) -> Result<bool> {
        let (Some(research), so_far) = (&self.research, self.earlier + self.answer.usage) else { return Ok(false) };
        let (Some(prepare), model) = (research.next_round(so_far.completion_tokens), research.model.clone()) else {
            return Ok(false);
        };
        let (job, answer) = match tokio::task::spawn_blocking(prepare).await.map_err(Error::internal)? {
            Err(Error { kind: ErrorKind::PromptTooLong, .. }) => return Ok(false),
            prepared => prepared?,
        };
        self.bill.reserve_round(job.prompt.len()).await?;
        self.generation = model.runner.engine.submit(job).map_err(from_engine)?;
        (self.answer, self.earlier) = (answer, so_far);
        Ok(true)
    }

    pub(super) fn cite_before(&mut self, event: &Event, sender: &Sender) {
        if let Some(cited) = self.research.as_mut().and_then(|research| research.follow(event)) {
            drop(sender.send(cited));
        }
    }
}
