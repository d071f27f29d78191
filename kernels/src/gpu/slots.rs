//! Recurrences.

use std::collections::HashMap;

use candle_core::{Result, bail};

use super::Gpu;
use super::abi::*;
use super::memory::Buffer;
use super::staging::{Key, bucket};
use crate::{Batch, Convolution, DeltaRule, Pooling, Rows, Slots, Span};

pub struct GpuSlots {
    slots: Buffer,
    len: usize,
    count: usize,
    gpu: Gpu,
}

impl GpuSlots {
    pub fn new(gpu: &Gpu, len: usize, count: usize) -> Result<Self> {
        Ok(Self { slots: gpu.0.memory.allocate(len * count * size_of::<f32>())?, len, count, gpu: gpu.clone() })
    }

    /// The batch's chains for an operation whose slots are `len` long, and the size of the grid's first axis.
    fn state(&self, len: usize, run: usize, batch: &Batch) -> Result<(SlotState, usize)> {
        if len != self.len {
            bail!("an operation needs slots of {len}, and these are of {}", self.len);
        }
        let gpu = &self.gpu;
        let chains = gpu.stage_once(Key::Chains { batch: batch.id, run }, || {
            if batch.spans().iter().flat_map(touched).any(|slot| slot as usize >= self.count) {
                bail!("there are only {} slots", self.count);
            }
            let stage = |spans: Vec<_>| Ok(Chain { count: spans.len(), spans: gpu.stage_loose(spans)? });
            gpu.stage(&chains(batch, run).into_iter().map(stage).collect::<Result<Vec<_>>>()?)
        })?;
        Ok((
            SlotState { chains: chains.address, slots: self.slots.address, slot_len: len as u64 },
            bucket(chains.count),
        ))
    }
}

fn touched(span: &Span) -> [u32; 2] {
    [if span.start == 0 { span.place.slot_after } else { span.place.slot_before }, span.place.slot_after]
}

/// Groups the spans so that no two groups touch one slot. Each keeps the batch's order.
fn chains(batch: &Batch, run: usize) -> Vec<Vec<SlotSpan>> {
    let (mut chains, mut chain_of_slot, mut earlier_runs) = (Vec::<Vec<SlotSpan>>::new(), HashMap::new(), 0);
    for span in batch.spans() {
        let [own, other] = touched(span).map(|slot| *chain_of_slot.entry(slot).or_insert(chains.len()));
        chains.push(Vec::new());
        if own != other {
            // The two have had no slot in common so far, so either may go first.
            let merged = std::mem::take(&mut chains[other]);
            chains[own].extend(merged);
            chain_of_slot.values_mut().filter(|chain| **chain == other).for_each(|chain| *chain = own);
        }
        let ([slot_before, slot_after], first_row) = (touched(span).map(|slot| slot as usize), span.rows.start);
        let (rows, position) = (span.rows.len(), span.start);
        chains[own].push(SlotSpan { first_row, rows, position, slot_before, slot_after, earlier_runs });
        earlier_runs += span.run_ends(run).count();
    }
    chains.retain(|chain| !chain.is_empty());
    chains
}

impl Slots for GpuSlots {
    fn convolve(&mut self, op: &Convolution, x: &Rows, residual: Option<&Rows>, batch: &Batch) -> Result<Rows> {
        let (gpu, rows, (taps, channels)) = (&self.gpu, batch.tokens().len(), op.taps.dims2()?);
        if !(1..=CONVOLVE_THREADS / WARP + 1).contains(&taps) {
            bail!("the GPU kernels take convolutions of up to {} taps", CONVOLVE_THREADS / WARP + 1);
        }
        let ((state, chains), y) = (self.state(op.slot_len()?, 1, batch)?, gpu.rows(rows, channels)?);
        let args = Convolve {
            state,
            x: gpu.view(x, rows, channels)?,
            taps: gpu.constant(&op.taps, taps, channels)?,
            kept: taps - 1,
            silu: op.silu,
            residual: gpu.optional_view(residual, rows, channels)?,
            y: y.target()?,
        };
        gpu.launch(SLOTS_CONVOLVE, [chains, channels.div_ceil(WARP), 1], args)?;
        Ok(y.into())
    }

    fn delta_rule(&mut self, op: &DeltaRule, qkv: &Rows, gates: [&Rows; 2], batch: &Batch) -> Result<Rows> {
        let (gpu, rows, [decays, strengths]) = (&self.gpu, batch.tokens().len(), gates);
        let (heads, head_decays) = (op.value_heads, decays.part_width(op.value_heads)?);
        if op.key_dim > DELTA_KEY_SIZE {
            bail!("the GPU kernels take linear attention's keys up to {DELTA_KEY_SIZE} wide");
        }
        op.check(head_decays)?;
        let ((state, chains), y) = (self.state(op.slot_len(), 1, batch)?, gpu.rows(rows, heads * op.value_dim)?);
        let args = Delta {
            state,
            qkv: gpu.view(qkv, rows, op.qkv_width())?,
            decays: gpu.view(decays, rows, decays.width())?,
            strengths: gpu.view(strengths, rows, heads)?,
            key_heads: op.key_heads,
            key_size: op.key_dim,
            value_size: op.value_dim,
            decay_rates: gpu.vector(&op.decay_rates, heads)?,
            decay_bias: gpu.vector(&op.decay_bias, decays.width())?,
            head_decays,
            has_floor: op.decay_floor.is_some(),
            decay_floor: op.decay_floor.unwrap_or(0.0),
            eps: DeltaRule::EPS,
            y: y.target()?,
        };
        let grid = [chains, op.value_dim.div_ceil(DELTA_COLUMNS), heads];
        gpu.queue().push(SLOTS_DELTA_RULE, grid, DELTA_ROWS * DELTA_ROW_BYTES, args)?;
        Ok(y.into())
    }

    fn pool(&mut self, op: &Pooling, values: &Rows, scores: &Rows, batch: &Batch) -> Result<Option<Rows>> {
        let (gpu, rows, run, columns) = (&self.gpu, batch.tokens().len(), op.bias.dim(0)?, op.targets() * op.width);
        let ((state, chains), entries) = (self.state(op.slot_len(), run, batch)?, batch.run_ends(run).count());
        let y = gpu.rows(entries.max(1), op.width)?;
        let (values, scores) = (gpu.view(values, rows, columns)?, gpu.view(scores, rows, columns)?);
        let bias = gpu.constant(&op.bias, run, columns)?;
        let args = Pool { state, values, scores, bias, run, overlap: op.overlap, y: y.target()? };
        gpu.launch(SLOTS_POOL, [chains, op.width.div_ceil(WARP), 1], args)?;
        Ok((entries > 0).then(|| y.into()))
    }
}
