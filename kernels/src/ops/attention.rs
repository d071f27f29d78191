//! Grouped-query attention over pages of keys and values.

use candle_core::{Result, Tensor};

use crate::{Batch, PAGE_TOKENS, RmsNorm, RowOps, Rows};

pub trait KvCache: Send {
    /// Causal attention: a row sees itself and what came before, as far back as the cache's window.
    ///
    /// The whole batch is stored before any of it is read, so a span may use pages that another fills in this call.
    fn attend(&mut self, step: Qkv, batch: &Batch) -> Result<Rows>;
}

/// A step's rows, each with its heads side by side.
#[derive(Clone, Copy)]
pub struct Qkv<'a> {
    pub queries: &'a Rows,
    pub keys: &'a Rows,
    pub values: &'a Rows,
    /// What the products of queries and keys are multiplied by.
    pub scale: f32,
    /// For each query and each key, before they turn.
    pub norms: Option<&'a [RmsNorm; 2]>,
    /// Element `i` of each query and key turns with element `pairs + i`.
    pub rotary: Option<&'a Angles>,
    pub bias: Option<DistanceBias<'a>>,
}

impl<'a> Qkv<'a> {
    pub fn new(queries: &'a Rows, keys: &'a Rows, values: &'a Rows, scale: f32) -> Self {
        Self { queries, keys, values, scale, norms: None, rotary: None, bias: None }
    }

    /// The queries and the keys, after any norms.
    pub(crate) fn normalized(&self, ops: &dyn RowOps) -> Result<[Rows; 2]> {
        match self.norms {
            Some([for_queries, for_keys]) => Ok([ops.norm(self.queries, for_queries)?, ops.norm(self.keys, for_keys)?]),
            None => Ok([self.queries.clone(), self.keys.clone()]),
        }
    }
}

/// Each row's rotation, as two `[rows, pairs]` tensors.
pub struct Angles {
    pub cos: Tensor,
    pub sin: Tensor,
}

/// Adds to a score the product of its query's features with the table's column for the distance to the key.
#[derive(Clone, Copy)]
pub struct DistanceBias<'a> {
    /// `[rows, heads * rank]`
    pub features: &'a Rows,
    /// `[rank, distances]`, in the order of positions: the last column is for distance zero. Farther keys get nothing.
    pub table: &'a Tensor,
}

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl KvShape {
    pub fn page_bytes(&self) -> usize {
        PAGE_TOKENS * 2 * self.kv_heads * entry_bytes(self.head_dim)
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }
}

/// Caches pad a head to whole vectors of a CPU, which are also whole steps of a tensor core.
pub(crate) fn padded(head_size: usize) -> usize {
    head_size.next_multiple_of(16)
}

pub(super) fn entry_bytes(width: usize) -> usize {
    padded(width) * size_of::<half::f16>()
}
