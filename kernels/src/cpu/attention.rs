//! Paged causal attention, with the rotation and the cache write fused in.

use std::cell::RefCell;

use candle_core::{Result, bail};

use super::attention_tile::{Bias, Queries, attend};
use super::kv_pages::KvPages;
use super::memory::Canvas;
use super::simd::{LANES, Simd};
use super::tile::{MAX_TILE_ROWS, split_evenly};
use super::view::View;
use super::{Cpu, matrix_of};
use crate::batch::visible;
use crate::{Batch, KvCache, KvShape, PAGE_TOKENS, Qkv, Rows};

thread_local! {
    static SCORES: RefCell<Vec<[f32; LANES]>> = const { RefCell::new(Vec::new()) };
}

pub struct Attention<S> {
    cpu: Cpu<S>,
    shape: KvShape,
    window: Option<usize>,
    pages: KvPages,
    /// Lets each row see the whole of its span, as the patches of an image do.
    pub looks_ahead: bool,
}

/// A step's inputs, with their shapes checked.
struct Step<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    scale: f32,
    /// Cosines and sines.
    angles: Option<[View<'a>; 2]>,
    /// Features and their table.
    bias: Option<[View<'a>; 2]>,
}

impl<'a> Step<'a> {
    fn new(step: Qkv<'a>, shape: KvShape, rows: usize) -> Result<Self> {
        let angles = step.rotary.map(|angles| -> Result<_> {
            let pairs = angles.cos.dim(1)?.min(shape.head_dim / 2);
            Ok([View::shaped(&angles.cos, rows, pairs)?, View::shaped(&angles.sin, rows, pairs)?])
        });
        let bias = step.bias.map(|bias| -> Result<_> {
            Ok([View::shaped(bias.features, rows, shape.heads * bias.table.dim(0)?)?, View::of(bias.table)?])
        });
        Ok(Self {
            queries: View::shaped(step.queries, rows, shape.query_width())?,
            keys: View::shaped(step.keys, rows, shape.key_width())?,
            values: View::shaped(step.values, rows, shape.key_width())?,
            scale: step.scale,
            angles: angles.transpose()?,
            bias: bias.transpose()?,
        })
    }

    #[inline(always)]
    fn copy_rotated(&self, row: usize, head: &[f32], out: &mut [f32]) {
        out[..head.len()].copy_from_slice(head);
        let Some([cos, sin]) = &self.angles else { return };
        let (xs, ys) = out.split_at_mut(cos.width);
        for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cos.row(row).iter().zip(sin.row(row))) {
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    }
}

impl<S: Simd> Attention<S> {
    pub fn new(cpu: &Cpu<S>, shape: KvShape, window: Option<usize>, pages: usize) -> Result<Self> {
        if !shape.heads.is_multiple_of(shape.kv_heads) {
            bail!("{} query heads can't share {} key heads", shape.heads, shape.kv_heads);
        }
        Ok(Self { cpu: cpu.clone(), shape, window, pages: KvPages::new(shape, pages, &cpu.arena)?, looks_ahead: false })
    }

    fn store(&mut self, step: &Step, batch: &Batch) {
        let (KvShape { kv_heads, head_dim, .. }, simd) = (self.shape, self.cpu.simd);
        let writer = self.pages.writer();
        self.cpu.pool.run(kv_heads, |head| {
            let mut key = vec![0.0; head_dim.next_multiple_of(LANES)];
            let mut value = key.clone();
            simd.vectorize(
                #[inline(always)]
                || {
                    for span in batch.spans() {
                        for (row, position) in span.placed_rows() {
                            step.copy_rotated(row, step.keys.head(row, head, head_dim), &mut key);
                            value[..head_dim].copy_from_slice(step.values.head(row, head, head_dim));
                            // SAFETY: each task has its own head.
                            unsafe { writer.store(simd, span.table(self.window).locate(position), head, &key, &value) };
                        }
                    }
                },
            );
        });
    }

    fn read(&self, step: &Step, batch: &Batch) -> Vec<f32> {
        let KvShape { heads, kv_heads, head_dim } = self.shape;
        let (sharing, padded) = (heads / kv_heads, head_dim.next_multiple_of(LANES));
        // A tile is a few of a span's queries to one KV head, counted token by token and then head by head.
        let mut tiles = Vec::new();
        for span in batch.spans() {
            tiles.extend(split_evenly(span.rows.len() * sharing, MAX_TILE_ROWS).map(|tile| (span, tile)));
        }

        let out = Canvas::new(batch.tokens().len() * heads * head_dim);
        // Head by head, so that a prefix that spans share is still in cache for the next of them.
        self.cpu.pool.run(kv_heads * tiles.len(), |task| {
            let (kv_head, (span, tile)) = (task / tiles.len(), &tiles[task % tiles.len()]);
            let place = |query: usize| (span.rows.start + query / sharing, kv_head * sharing + query % sharing);
            let seen_by = |query: usize| match self.looks_ahead {
                true => 0..span.positions().end,
                false => visible(span.start + query / sharing, self.window),
            };
            let origin = seen_by(tile.start).start / PAGE_TOKENS * PAGE_TOKENS;
            let table = span.table(self.window).holding(origin..seen_by(tile.end - 1).end);

            let mut vectors = vec![0.0; tile.len() * padded];
            let (mut seen, mut features) = ([const { 0..0 }; MAX_TILE_ROWS], [&[][..]; MAX_TILE_ROWS]);
            for (index, (query, vector)) in tile.clone().zip(vectors.chunks_mut(padded)).enumerate() {
                let ((row, head), positions) = (place(query), seen_by(query));
                step.copy_rotated(row, step.queries.head(row, head, head_dim), vector);
                vector.iter_mut().for_each(|x| *x *= step.scale);
                seen[index] = positions.start - origin..positions.end - origin;
                features[index] = step.bias.as_ref().map_or(&[], |[all, table]| all.head(row, head, table.count));
            }
            let bias = step.bias.as_ref().map(|[_, table]| Bias { features, table });
            let queries = Queries { vectors: &mut vectors, visible: &seen[..tile.len()], kv_head, bias };
            SCORES.with_borrow_mut(|scores| attend(self.cpu.simd, &self.pages, table, queries, scores));
            for ((row, head), result) in tile.clone().map(place).zip(vectors.chunks(padded)) {
                // SAFETY: each query belongs to one task.
                unsafe { out.write((row * heads + head) * head_dim, &result[..head_dim]) };
            }
        });
        // SAFETY: a batch's spans cover its rows, and the tiles cover every head of those.
        unsafe { out.finish() }
    }
}

impl<S: Simd> KvCache for Attention<S> {
    fn attend(&mut self, step: Qkv, batch: &Batch) -> Result<Rows> {
        let [queries, keys] = step.normalized(&self.cpu)?;
        let step = Step::new(Qkv { queries: &queries, keys: &keys, ..step }, self.shape, batch.tokens().len())?;
        self.store(&step, batch);
        matrix_of(self.read(&step, batch), self.shape.query_width())
    }
}
