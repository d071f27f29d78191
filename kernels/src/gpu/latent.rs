//! Attention over latent vectors, pooled entries and an index of those.

use candle_core::{Result, bail};

use super::Gpu;
use super::abi::*;
use super::attention::Reader;
use super::memory::Loan;
use super::pages::Pages;
use super::staging::bucket;
use crate::ops::attention::padded;
use crate::{Batch, Capacity, Index, LatentCache, LatentShape, Latents, Rows};

/// A long prompt's rows are scored in several launches, which share this many floats.
const MOST_SCORES: usize = 1 << 24;

pub struct Cache {
    shape: LatentShape,
    own: Pages,
    pooled: Option<Pages>,
    keys: Option<Pages>,
    reader: Reader,
    gpu: Gpu,
}

impl Cache {
    pub fn new(gpu: &Gpu, shape: LatentShape, capacity: Capacity) -> Result<Self> {
        let pages = |width, run, window| Pages::new(gpu, (1, padded(width)), run, window, capacity);
        Ok(Self {
            shape,
            reader: Reader::new(gpu, [padded(shape.width), padded(shape.width), shape.value_width])?,
            own: pages(shape.width, 1, shape.window)?,
            pooled: shape.run.map(|run| pages(shape.width, run, None)).transpose()?,
            keys: shape.index_width.zip(shape.run).map(|(width, run)| pages(width, run, None)).transpose()?,
            gpu: gpu.clone(),
        })
    }

    /// The write of a step's pooled entries, or of their keys. There is none if the batch ends no run.
    fn write_runs(&self, pages: &Pages, x: Option<&Rows>, width: usize, batch: &Batch) -> Result<Option<Stored>> {
        match x {
            Some(x) => pages.write(&self.gpu, x, width, batch).map(Some),
            None if batch.run_ends(pages.run).next().is_none() => Ok(None),
            None => bail!("runs end in this step, and have no entries"),
        }
    }

    /// `[row][top_k]`, filled for the rows that have more than that to choose from.
    fn choose(&self, index: Index, queries: Table, keys: &Pages, batch: &Batch) -> Result<Loan> {
        let (gpu, rows) = (&self.gpu, batch.tokens().len());
        let longest = batch.spans().iter().map(|span| span.positions().end).max().unwrap_or(0);
        let most_entries = (longest / keys.run).next_power_of_two().max(INDEX_ENTRIES);
        let at_once = (MOST_SCORES / most_entries).clamp(1, bucket(rows));
        let (chosen, scores) =
            (gpu.borrow::<i32>(bucket(rows) * index.top_k)?, gpu.borrow::<f32>(at_once * most_entries)?);
        let args = Choose {
            tiles: gpu.query_tiles(batch, &self.own, Some(keys), 1..usize::MAX, 1)?.address,
            queries,
            weights: gpu.view(index.weights, rows, queries.heads)?,
            keys: keys.pooled(),
            scores: scores.address,
            most_entries: most_entries as u64,
            top_k: index.top_k,
            chosen: chosen.address,
            first_tile: 0,
        };
        for first_tile in (0..bucket(rows)).step_by(at_once) {
            let (tiles, args) = (at_once.min(bucket(rows) - first_tile), Choose { first_tile, ..args });
            gpu.launch(INDEX_SCORE, [tiles, most_entries / INDEX_ENTRIES, 1], args)?;
            gpu.launch(INDEX_SELECT, [tiles, 1, 1], args)?;
        }
        Ok(chosen)
    }
}

impl LatentCache for Cache {
    fn attend(&mut self, step: Latents, batch: &Batch) -> Result<Rows> {
        let (gpu, LatentShape { width, value_width, index_width, .. }) = (&self.gpu, self.shape);
        let (queries, _scratch) = gpu.write_queries(step.queries, width, batch)?;
        let mut writes = vec![queries, self.own.write(gpu, step.entries, width, batch)?];
        let mut args = Attend { queries: queries.table, value_width, scale: step.scale, ..Attend::default() };
        if let Some(sinks) = step.sinks {
            args.sinks = gpu.vector(sinks, queries.table.heads)?;
        }
        if let Some(pooled) = &self.pooled {
            writes.extend(self.write_runs(pooled, step.pooled, width, batch)?);
        }

        let (Some(index), Some(keys), Some(index_width)) = (step.index, &self.keys, index_width) else {
            gpu.store(&writes, batch)?;
            return self.reader.attend(gpu, &self.own, self.pooled.as_ref(), args, batch);
        };
        let (index_queries, _scratch) = gpu.write_queries(index.queries, index_width, batch)?;
        writes.push(index_queries);
        writes.extend(self.write_runs(keys, index.keys, index_width, batch)?);
        gpu.store(&writes, batch)?;
        let chosen = self.choose(index, index_queries.table, keys, batch)?;
        self.reader.attend(
            gpu,
            &self.own,
            self.pooled.as_ref(),
            Attend { chosen: chosen.address, top_k: index.top_k, ..args },
            batch,
        )
    }
}
