//! Every operation in plain candle: slow, runs on any device, and defines what the tuned forms must compute.

mod attention;
mod feed_forward;
mod images;
mod latent;
mod linear;
mod pages;
pub(crate) mod rows;
mod slots;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use crate::{
    Backend, Capacity, Experts, FeedForward, Fused, GatedMlp, KvCache, KvShape, LatentCache, LatentShape, Linear,
    Projection, Routing, RowOps, Rows, Slots,
};

pub struct Reference {
    device: Device,
    cache_type: DType,
}

impl Reference {
    /// Rounds what it caches to `f16`, as the tuned forms do.
    pub fn new(device: Device) -> Self {
        Self { device, cache_type: DType::F16 }
    }

    /// Caches in `f32`, for comparing whole models with other implementations: rounding would tip near ties in routers.
    pub fn exact(device: Device) -> Self {
        Self { device, cache_type: DType::F32 }
    }
}

impl Backend for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn linear(&self, parts: Vec<Projection>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(linear::Stack { parts, device: self.device.clone() }))
    }

    fn blockwise(&self, blocks: Vec<Projection>) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(linear::Blocks(blocks)))
    }

    fn mlp(&self, mlp: GatedMlp) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(mlp))
    }

    fn experts(&self, experts: Vec<GatedMlp>, routing: Routing) -> Result<Box<dyn Experts>> {
        Ok(Box::new(feed_forward::Mixture { experts, routing }))
    }

    fn row_ops(&self) -> Arc<dyn RowOps> {
        Arc::new(rows::Ops)
    }

    fn kv_cache(&self, shape: KvShape, window: Option<usize>, _: Capacity) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(attention::Cache { shape, pages: pages::Pages::new(1, window, self.cache_type) }))
    }

    fn latent_cache(&self, shape: LatentShape, _: Capacity) -> Result<Box<dyn LatentCache>> {
        Ok(Box::new(latent::Cache::new(shape, self.cache_type)))
    }

    fn slots(&self, _: usize, _: Capacity) -> Result<Box<dyn Slots>> {
        Ok(Box::<slots::States>::default())
    }
}

fn around(x: &Rows, fused: Fused, op: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Rows> {
    let x = x.host()?;
    let y = match fused.norm {
        Some(norm) => op(&candle_nn::ops::rms_norm_slow(x, &norm.weight, norm.eps)?)?,
        None => op(x)?,
    };
    add((y * f64::from(fused.scale))?, fused.residual)
}

fn add(y: Tensor, residual: Option<&Rows>) -> Result<Rows> {
    match residual {
        Some(residual) => (residual.host()? + y).map(Rows::from),
        None => Ok(y.into()),
    }
}

/// Joins the tensors that a fallible iterator gives.
fn cat(tensors: impl IntoIterator<Item = Result<Tensor>>, dim: usize) -> Result<Tensor> {
    Tensor::cat(&tensors.into_iter().collect::<Result<Vec<_>>>()?, dim)?.contiguous()
}

fn soft_cap(x: &Tensor, cap: Option<f32>) -> Result<Tensor> {
    cap.map_or(Ok(x.clone()), |cap| (x / f64::from(cap))?.tanh()? * f64::from(cap))
}

fn softplus(x: &Tensor) -> Result<Tensor> {
    // In `f32`, adding one would round the small terms away.
    let tail = (x.abs()?.neg()?.to_dtype(DType::F64)?.exp()? + 1.0)?.log()?;
    x.relu()? + tail.to_dtype(DType::F32)?
}
