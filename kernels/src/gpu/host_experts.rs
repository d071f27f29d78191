//! Experts that stay in the host's memory. A step stops for them: its rows go down, and their results come up.

use std::sync::Arc;

use candle_core::Result;

use super::Gpu;
use super::rows::read_rows;
use super::staging::resolve;
use crate::{Experts, Fused, RowOps, Rows};

pub struct HostExperts {
    pub experts: Arc<dyn Experts>,
    pub gpu: Gpu,
}

impl Experts for HostExperts {
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> Result<Rows> {
        let (gpu, count) = (&self.gpu, x.count());
        let [x, logits] = [x, logits].map(|rows| gpu.view(rows, count, rows.width()).map(|view| (view, rows.width())));
        let (x, logits) = (x?, logits?);
        let (y, experts, norm) = (gpu.rows(count, x.1)?, Arc::clone(&self.experts), fused.norm.cloned());
        let (tokens, scale, target) = (tokens.to_vec(), fused.scale, y.view().data);
        gpu.queue().push_interlude(Box::new(move |driver, late_tokens| {
            let [x, logits] = [x, logits].map(|(view, width)| read_rows(driver, view, (count, width)).map(Rows::from));
            let tokens: Vec<_> = tokens.iter().map(|&id| resolve(id, late_tokens)).collect();
            let y = experts.forward(&x?, &logits?, &tokens, Fused { norm: norm.as_ref(), scale, residual: None })?;
            driver.upload(target, bytemuck::cast_slice(&y.to_tensor()?.flatten_all()?.to_vec1::<f32>()?))
        }));
        let y = y.into();
        fused.residual.map_or(Ok(Rows::clone(&y)), |residual| gpu.add(residual, &y))
    }
}
