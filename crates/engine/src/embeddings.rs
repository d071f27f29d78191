//! Rows that take the place of tokens' embeddings. They are asked for only when a step is going to need them.

use std::ops::Range;

use candle_core::Tensor;
use tallow_kernels::{Batch, Rows};
use tallow_scheduler::Mark;
use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use crate::Error;

/// Such as one image's.
pub struct Embedding {
    /// A hash of what the rows are made from, for the cache.
    pub key: [u8; 32],
    /// Their positions in the prompt, in order.
    pub runs: Vec<Range<usize>>,
    /// Has them made elsewhere, on the host, and returns at once. After a preemption it may be called again.
    pub compute: Box<dyn Fn() -> Receiver<Result<Rows, Error>> + Send>,
}

/// A sequence's embeddings, each with its rows or the lack of them.
pub struct Embeddings(Vec<(Embedding, Supply)>);

enum Supply {
    Absent,
    Asked(Receiver<Result<Rows, Error>>),
    Here(Tensor),
}

impl Embedding {
    fn end(&self) -> usize {
        self.runs.last().map_or(0, |run| run.end)
    }

    fn take(&self, rows: &Rows) -> Result<Tensor, Error> {
        match self.runs.iter().map(Range::len).sum::<usize>() {
            places if places == rows.count() => rows.to_tensor().map_err(Error::failed),
            places => Err(Error::failed(format!("an embedding has {} rows for {places} places", rows.count()))),
        }
    }
}

impl Embeddings {
    pub fn new(embeddings: Vec<Embedding>) -> Self {
        Self(embeddings.into_iter().map(|embedding| (embedding, Supply::Absent)).collect())
    }

    pub fn marks(&self) -> Vec<Mark> {
        self.0.iter().filter_map(|(embedding, _)| Some((embedding.runs.first()?.start, embedding.key))).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gathers those from `position` on, one at a time, and lets the others go. A sequence that has no place yet
    /// holds none, so the KV cache bounds them all. Returns the position from which none is missing.
    pub fn gather(&mut self, position: Option<usize>) -> Result<usize, Error> {
        let (mut floor, mut is_waiting) = (0, false);
        for (embedding, supply) in &mut self.0 {
            match supply {
                _ if position.is_none_or(|position| position >= embedding.end()) => *supply = Supply::Absent,
                Supply::Absent if !is_waiting => *supply = Supply::Asked((embedding.compute)()),
                _ => {}
            }
            if let Supply::Asked(rows) = supply {
                match rows.try_recv() {
                    Ok(rows) => *supply = Supply::Here(embedding.take(&rows?)?),
                    Err(TryRecvError::Empty) => is_waiting = true,
                    Err(TryRecvError::Closed) => return Err(Error::failed("the image encoder has stopped")),
                }
            }
            if !matches!(supply, Supply::Here(_)) {
                floor = floor.max(embedding.end());
            }
        }
        Ok(floor)
    }

    /// Gives the batch those among `positions`, which are about to be pushed to it.
    pub fn fill(&self, positions: Range<usize>, batch: &mut Batch) -> candle_core::Result<()> {
        for (embedding, supply) in &self.0 {
            let (Supply::Here(rows), mut earlier) = (supply, 0) else { continue };
            for run in &embedding.runs {
                let shared = run.start.max(positions.start)..run.end.min(positions.end);
                if !shared.is_empty() {
                    let rows = rows.narrow(0, earlier + shared.start - run.start, shared.len())?;
                    batch.embed(batch.tokens().len() + shared.start - positions.start, rows);
                }
                earlier += run.len();
            }
        }
        Ok(())
    }
}
