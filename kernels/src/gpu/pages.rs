//! Pages of entries on the device, and a step's writes to them.

use candle_core::{Result, bail};

use super::Gpu;
use super::abi::{Address, Pooled, STORE, Store, Stored, Table};
use super::memory::{Buffer, Loan};
use super::row_ops::head_blocks;
use super::staging::{Key, Staged, bucket};
use crate::ops::attention::padded;
use crate::{Batch, Capacity, PAGE_TOKENS, Rows};

/// An entry for each run of positions and each head.
pub struct Pages {
    pub table: Table,
    pub window: Option<usize>,
    pub run: usize,
    count: usize,
    _entries: Buffer,
}

impl Pages {
    pub fn new(
        gpu: &Gpu,
        (heads, width): (usize, usize),
        run: usize,
        window: Option<usize>,
        capacity: Capacity,
    ) -> Result<Self> {
        let (count, per_page) = (capacity.pages_for(window), PAGE_TOKENS.div_ceil(run));
        if count * per_page > i32::MAX as usize {
            bail!("{count} pages are more than the GPU kernels can number");
        }
        let entries = gpu.0.memory.allocate(count * heads * per_page * width * size_of::<u16>())?;
        Ok(Self {
            table: Table { entries: entries.address, heads, per_page, width },
            window,
            run,
            count,
            _entries: entries,
        })
    }

    pub fn pooled(&self) -> Pooled {
        Pooled { table: self.table, run: self.run }
    }

    /// The write of `x`, which has a row for each run that the batch ends, to the start of those runs' entries.
    pub fn write(&self, gpu: &Gpu, x: &Rows, head_size: usize, batch: &Batch) -> Result<Stored> {
        let key = Key::Places { batch: batch.id, windowed: self.window.is_some(), run: self.run };
        let places = gpu.stage_once(key, || {
            self.tables(gpu, batch)?;
            let places = batch.run_ends(self.run).map(|(span, position)| span.table(self.window).locate(position));
            gpu.stage(&Vec::from_iter(places.map(|(page, at)| page * self.table.per_page + at / self.run)))
        })?;
        Ok(Stored { places: places.address, ..gpu.stored(x, places.count, head_size, self.table)? })
    }

    /// The spans' page tables, end to end.
    pub fn tables(&self, gpu: &Gpu, batch: &Batch) -> Result<Address> {
        let staged = gpu.stage_once(Key::Pages { batch: batch.id, windowed: self.window.is_some() }, || {
            self.check(batch)?;
            let pages = Vec::from_iter(batch.spans().iter().map(|span| &span.table(self.window).ids[..])).concat();
            Ok(Staged { address: gpu.stage_loose_words(&pages)?, count: pages.len() })
        });
        Ok(staged?.address)
    }

    /// Kernels trust page tables.
    fn check(&self, batch: &Batch) -> Result<()> {
        for span in batch.spans() {
            let (table, seen) = (span.table(self.window), crate::batch::visible(span.start, self.window).start);
            let covers = table.skipped <= seen / PAGE_TOKENS
                && span.positions().end <= (table.skipped + table.ids.len()) * PAGE_TOKENS;
            if !covers || table.ids.iter().any(|&page| page as usize >= self.count) {
                bail!("a sequence's pages don't cover it, or are not among the {} that there are", self.count);
            }
        }
        Ok(())
    }
}

impl Gpu {
    fn stored(&self, x: &Rows, count: usize, head_size: usize, table: Table) -> Result<Stored> {
        let (x, count) = (self.view(x, count, table.heads * head_size)?, self.count(count)?);
        Ok(Stored { x, count, head_size, table, padded: padded(head_size), ..Stored::default() })
    }

    /// The write of a step's queries to scratch, and that scratch.
    pub(super) fn write_queries(&self, queries: &Rows, head_size: usize, batch: &Batch) -> Result<(Stored, Loan)> {
        let (rows, heads, width) = (batch.tokens().len(), queries.part_width(head_size)?, padded(head_size));
        let entries = self.borrow::<u16>(bucket(rows) * heads * width)?;
        let table = Table { entries: entries.address, heads, per_page: 1, width };
        Ok((self.stored(queries, rows, head_size, table)?, entries))
    }

    /// Makes all of a layer's writes in one launch.
    pub(super) fn store(&self, writes: &[Stored], batch: &Batch) -> Result<()> {
        let heads = writes.iter().map(|write| write.table.heads).max().unwrap_or(0);
        let grid = [bucket(batch.tokens().len()), head_blocks(heads), writes.len()];
        self.launch(STORE, grid, Store { parts: self.stage(writes)?.address })
    }
}
