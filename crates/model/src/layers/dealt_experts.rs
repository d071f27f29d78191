//! Which of a layer's experts a rank holds, and where.

use tallow_kernels::{Experts, Fused, Routing, Rows};

use super::MlpSpec;
use crate::Result;
use crate::loader::Loader;

/// The experts that take every row, apart from those that are chosen.
struct Apart([Box<dyn Experts>; 2]);

/// `count` experts are dealt out whole. Any that take every row would weigh on whichever rank had them, or on the host,
/// so they are split as a dense layer is.
pub fn load_experts(
    loader: &mut Loader,
    prefix: &str,
    expert: MlpSpec,
    count: usize,
    routing: Routing,
) -> Result<Box<dyn Experts>> {
    let (seat, always) = (loader.seat(), routing.always);
    let (own, inner) = (seat.deal(count), seat.deal_channels(expert.inner));
    let chosen = |loader: &mut Loader| expert.read_many(loader, &format!("{prefix}.experts"), own, expert.inner.into());
    let shared =
        |loader: &mut Loader| expert.read_many(loader, &format!("{prefix}.shared_experts"), always.into(), inner);
    if !loader.is_spread() {
        return loader.experts(routing, |loader| Ok(chosen(loader)?.into_iter().chain(shared(loader)?).collect()));
    }
    let part = |elsewhere, weight: f32| Routing { elsewhere, scale: routing.scale * weight, ..routing.clone() };
    let chosen = loader.experts(part((own.range().start, count + always - own.range().end), own.weight()), chosen)?;
    if always == 0 {
        return Ok(chosen);
    }
    Ok(Box::new(Apart([loader.backend.experts(shared(loader)?, part((count, 0), inner.weight()))?, chosen])))
}

impl Experts for Apart {
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> candle_core::Result<Rows> {
        let shared = self.0[0].forward(x, logits, tokens, fused)?;
        self.0[1].forward(x, logits, tokens, Fused { residual: Some(&shared), ..fused })
    }
}
