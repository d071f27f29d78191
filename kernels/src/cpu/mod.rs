//! The tuned CPU back end.
//!
//! A row's result never depends on the rest of its batch: activations are scaled within a row, and every sum runs
//! in one order whatever tile or thread it falls to.

// Tiles index several fixed-size arrays by one counter, which the compiler unrolls into registers.
#![allow(unsafe_code, clippy::needless_range_loop)]

mod activations;
mod attention;
mod attention_tile;
mod feed_forward;
mod float_matrix;
mod images;
mod int_matrix;
mod int_tile;
mod kv_pages;
mod latent;
mod linear;
mod math;
mod matrix;
mod memory;
mod pool;
mod product;
mod quantize;
mod routing;
mod rows;
mod simd;
mod slots;
mod stack;
mod tile;
mod view;

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
pub use memory::release_freed_memory;
pub use quantize::quantize;
pub(crate) use quantize::transpose;

use self::memory::{Arena, Canvas};
use self::{pool::Pool, simd::Simd};
use crate::{
    Backend, Capacity, Experts, FeedForward, GatedMlp, ImageOps, KvCache, KvShape, LatentCache, LatentShape, Linear,
    Projection, Routing, RowOps, Rows, Slots,
};

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa(Token);

#[derive(Clone, Copy)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] value of an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::Token::Neon($simd) => $body,
            $crate::cpu::Token::Portable($simd) => $body,
        }
    };
}
use with_simd;

impl Isa {
    const PORTABLE: Self = Self(Token::Portable(simd::Portable));

    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let tuned = [simd::Avx512::detect().map(Token::Avx512), simd::Avx2::detect().map(Token::Avx2)];
        #[cfg(target_arch = "aarch64")]
        let tuned = [simd::Neon::detect().map(Token::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let tuned: [Option<Token>; 0] = [];
        tuned.into_iter().flatten().map(Self).chain([Self::PORTABLE])
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    pub fn name(self) -> &'static str {
        with_simd!(self, simd => simd.name())
    }

    pub fn backend(self, threads: usize) -> Result<Arc<dyn Backend>> {
        let (pool, arena) = (Arc::new(Pool::new(threads)?), Arc::default());
        Ok(with_simd!(self, simd => Arc::new(Cpu { simd, pool, arena })))
    }
}

#[derive(Clone)]
struct Cpu<S> {
    simd: S,
    pool: Arc<Pool>,
    arena: Arc<Arena>,
}

impl<S> Cpu<S> {
    /// Builds a `[rows, width]` matrix in parallel. `fill` is given each row's index and its zeroed elements.
    fn map_rows(&self, rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let out = Canvas::new(rows * width);
        self.pool.run(rows, |index| {
            let mut row = vec![0.0; width];
            fill(index, &mut row);
            // SAFETY: each task writes its own row.
            unsafe { out.write(index * width, &row) };
        });
        // SAFETY: every row has been written.
        unsafe { out.finish() }
    }
}

impl<S: Simd> Backend for Cpu<S> {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn linear(&self, parts: Vec<Projection>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(linear::CpuLinear::new(self, parts)?))
    }

    fn mlp(&self, mlp: GatedMlp) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(feed_forward::Dense::new(self, mlp)?))
    }

    fn blockwise(&self, blocks: Vec<Projection>) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(linear::Blockwise::new(self, blocks)?))
    }

    fn experts(&self, experts: Vec<GatedMlp>, routing: Routing) -> Result<Box<dyn Experts>> {
        Ok(Box::new(feed_forward::Mixture::new(self, experts, routing)?))
    }

    fn row_ops(&self) -> Arc<dyn RowOps> {
        Arc::new(self.clone())
    }

    fn image_ops(&self) -> Arc<dyn ImageOps> {
        Arc::new(self.clone())
    }

    fn kv_cache(&self, shape: KvShape, window: Option<usize>, capacity: Capacity) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(attention::Attention::new(self, shape, window, capacity.pages_for(window))?))
    }

    fn latent_cache(&self, shape: LatentShape, capacity: Capacity) -> Result<Box<dyn LatentCache>> {
        Ok(Box::new(latent::CpuLatents::new(self, shape, capacity)?))
    }

    fn slots(&self, len: usize, capacity: Capacity) -> Result<Box<dyn Slots>> {
        Ok(Box::new(slots::CpuSlots::new(self, len, capacity.slots)?))
    }
}

fn matrix_of(elements: Vec<f32>, width: usize) -> Result<Rows> {
    Tensor::from_vec(elements, ((), width), &Device::Cpu).map(Rows::from)
}
