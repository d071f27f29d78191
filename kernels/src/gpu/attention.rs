//! Cuts a batch's queries into tiles and chooses the kernels that attend with them.

use std::ops::Range;

use candle_core::{Context, Result, bail};

use super::abi::*;
use super::pages::Pages;
use super::staging::{Key, Staged, bucket};
use super::{ARRIVAL_COUNTERS, Gpu};
use crate::{Batch, Rows};

type KernelAndQueries = (Kernel<Attend>, usize);

/// By the widest value that they take. The first is for decoding, and the last that fits the device is for prompts.
const VARIANTS: [(usize, &[KernelAndQueries]); 3] = [
    (128, &[(ATTEND_128_BY_16, 16), (ATTEND_128_BY_32, 32), (ATTEND_128_BY_64, 64)]),
    (256, &[(ATTEND_256_BY_16, 16), (ATTEND_256_BY_32, 32)]),
    (512, &[(ATTEND_512_BY_16, 16), (ATTEND_512_BY_32, 32)]),
];
/// What a thread needs beside its sums and scores, roughly.
const OTHER_REGISTERS: usize = 32;
/// A split must have enough entries to pay for joining it to the others.
const LEAST_SPLIT_LOTS: usize = 2;
const MOST_SPLITS: usize = 32;
/// Even a full device splits a long context, or it would wait for that one among many short ones.
const LONG_CONTEXT: (usize, usize) = (1024, 4);

/// A kernel, fitted to a cache's shape and the device's shared memory.
#[derive(Clone, Copy)]
struct Variant {
    kernel: Kernel<Attend>,
    queries: usize,
    stages: usize,
    shared_bytes: usize,
    /// The floats that a split hands over.
    partial_len: usize,
}

pub struct Reader {
    narrow: Variant,
    wide: Variant,
}

impl Reader {
    /// The widths are those of a padded key, of a whole entry and of a value.
    pub fn new(gpu: &Gpu, [key, entry, value]: [usize; 3]) -> Result<Self> {
        let too_wide = || format!("heads of {key} are too wide for the GPU kernels");
        let (widest, kernels) = VARIANTS.into_iter().find(|&(widest, _)| value <= widest).with_context(too_wide)?;
        // An entry itself goes to shared memory, or only its address.
        let properties = &gpu.0.properties;
        let staged_bytes =
            if properties.copies_ahead() { (entry + ROW_PADDING) * size_of::<u16>() } else { size_of::<Address>() };
        let mut variants = kernels.iter().filter_map(|&(kernel, queries)| {
            let partial_len = queries * widest + queries / 4 * ATTEND_THREADS;
            let fixed = queries * (key + ATTEND_ENTRIES + 2 * ROW_PADDING) * size_of::<u16>()
                + queries * ATTEND_THREADS / WARP * size_of::<f32>();
            let bytes = |stages: usize| fixed + stages * ATTEND_ENTRIES * staged_bytes;
            let stages = (1..=2).rfind(|&stages| EXCHANGE_BYTES + bytes(stages) <= properties.shared_bytes)?;
            let registers = queries * widest / ATTEND_THREADS + queries + OTHER_REGISTERS;
            let variant = Variant { kernel, queries, stages, shared_bytes: bytes(stages), partial_len };
            (registers <= properties.registers()).then_some(variant)
        });
        let narrow = variants.next().with_context(too_wide)?;
        let mut wide = variants.next_back().unwrap_or(narrow);
        if properties.has_warpgroups && [key, entry] == [GROUPED_HEAD, 2 * GROUPED_HEAD] {
            let shared_bytes = 2 * ATTEND_ENTRIES * entry * size_of::<u16>() + SWIZZLE_BYTES;
            wide = Variant { kernel: ATTEND_128_GROUPED, shared_bytes, ..wide };
        }
        Ok(Self { narrow, wide })
    }

    /// `args` has the queries, and all but the tables of entries.
    pub fn attend(&self, gpu: &Gpu, own: &Pages, pooled: Option<&Pages>, args: Attend, batch: &Batch) -> Result<Rows> {
        let (heads, cache_heads) = (args.queries.heads, own.table.heads);
        if !heads.is_multiple_of(cache_heads) {
            bail!("{heads} heads can't share {cache_heads} keys");
        }
        let (group, y) = (heads / cache_heads, gpu.rows(batch.tokens().len(), heads * args.value_width)?);
        let (window, arrivals) = (own.window.unwrap_or(usize::MAX), gpu.0.arrivals.address);
        let runs = pooled.map(Pages::pooled).unwrap_or_default();
        let args = Attend {
            own: own.table,
            pooled: runs,
            window,
            arrivals,
            y: y.target()?,
            next_x: y.prepared_target()?,
            ..args
        };

        let first_wide = self.narrow.queries / group + 1;
        for (variant, span_rows) in [(self.narrow, 1..first_wide), (self.wide, first_wide..usize::MAX)] {
            let tile_rows = if pooled.is_some() { 1 } else { (variant.queries / group).max(1) };
            let tiles = gpu.query_tiles(batch, own, pooled, span_rows, tile_rows)?;
            if tiles.count > 0 {
                variant.launch(gpu, tiles, Attend { tile_heads: group.min(variant.queries), ..args })?;
            }
        }
        Ok(y.into())
    }
}

impl Variant {
    fn launch(self, gpu: &Gpu, tiles: Staged, args: Attend) -> Result<()> {
        let (group, units) = (args.queries.heads / args.own.heads, gpu.0.properties.multiprocessors);
        let (across, down) = (bucket(tiles.count), args.own.heads * group.div_ceil(args.tile_heads));
        let (least_entries, splits) = match across * down {
            tasks if tasks <= units => (LEAST_SPLIT_LOTS * ATTEND_ENTRIES, (3 * units / tasks).min(MOST_SPLITS)),
            tasks if tasks <= (16 * units).min(ARRIVAL_COUNTERS) => LONG_CONTEXT,
            _ => (0, 1),
        };
        let partials = gpu.borrow::<f32>(if splits > 1 { across * down * splits * self.partial_len } else { 0 })?;
        let args =
            Attend { tiles: tiles.address, stages: self.stages, least_entries, partials: partials.address, ..args };
        gpu.queue().push(self.kernel, [across, down, splits], self.shared_bytes, args)
    }
}

impl Gpu {
    /// The tiles of the spans whose numbers of rows are in `span_rows`.
    pub(super) fn query_tiles(
        &self,
        batch: &Batch,
        own: &Pages,
        pooled: Option<&Pages>,
        span_rows: Range<usize>,
        tile_rows: usize,
    ) -> Result<Staged> {
        let (windowed, bounds) = (own.window.is_some(), (span_rows.start, span_rows.end));
        self.stage_once(
            Key::QueryTiles { batch: batch.id, windowed, pooled: pooled.is_some(), span_rows: bounds, tile_rows },
            || {
                let (mut own_pages, mut pooled_pages) =
                    (own.tables(self, batch)?, pooled.unwrap_or(own).tables(self, batch)?);
                let mut tiles = Vec::new();
                for span in batch.spans() {
                    let own = span.table(own.window);
                    if span_rows.contains(&span.rows.len()) {
                        tiles.extend(span.placed_rows().step_by(tile_rows).map(|(first_row, position)| {
                            let rows = tile_rows.min(span.rows.end - first_row);
                            QueryTile { first_row, rows, position, own_pages, skipped: own.skipped, pooled_pages }
                        }));
                    }
                    own_pages = own_pages.skip::<u32>(own.ids.len());
                    pooled_pages = pooled_pages.skip::<u32>(span.place.pages.ids.len());
                }
                // The last rows of a prompt have the most to read, so they should start first.
                tiles.reverse();
                self.stage(&tiles)
            },
        )
    }
}
