//! Mixtures of experts. Their number is read from the router, so a pruned model may have any.

use serde::Deserialize;
use tallow_kernels::{Experts, Fused, Gate, RmsNorm, Routing, RowOps, Rows, Score};

use super::dealt_experts::load_experts;
use super::{Columns, DecoderConfig, Feed, MlpSpec, Size, Split, Sum};
use crate::Result;
use crate::loader::Loader;

/// An entry of a config's `mlp_layer_types`.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum FeedType {
    Dense,
    #[serde(alias = "moe")]
    Sparse,
    /// Sparse, with experts chosen by token.
    HashMoe,
}

impl FeedType {
    /// The layer's type as the config lists it, or else `first` for the first `count` layers and sparse for the rest.
    pub fn of_layer(loader: &Loader, index: usize, (first, count): (Self, usize)) -> Result<Self> {
        let unlisted = if index < count { first } else { Self::Sparse };
        Ok(loader.settings.of_layer("mlp_layer_types", index)?.unwrap_or(unlisted))
    }
}

#[derive(Clone)]
pub struct ExpertsSpec {
    pub expert: MlpSpec,
    /// Its bias or table is filled in from the checkpoint.
    pub routing: Routing,
    /// Whether the router has a bias for choosing.
    pub biased: bool,
    /// Whether a table by token does the choosing.
    pub hashed: bool,
    pub shared: Shared,
    pub latent: Option<Latent>,
}

/// What every row goes through besides its chosen experts.
#[derive(Clone, Copy)]
pub enum Shared {
    None,
    /// An MLP of this inner size.
    Plain(usize),
    /// The same, times the sigmoid of one more projection.
    Gated(usize),
    /// This many experts, whose shares the router gives along with the others'.
    Routed(usize),
}

/// A narrower space that the routed experts work in.
#[derive(Clone, Copy)]
pub struct Latent {
    pub width: usize,
    /// Whether their result is normalized on its way back.
    pub normed: bool,
}

struct Mixture {
    /// The router, then any gate of the shared expert, then any projection to the latent space.
    input: Split,
    experts: Box<dyn Experts>,
    shared: Option<Box<dyn Feed>>,
    gated: bool,
    out_of_latent: Option<(Sum, Option<RmsNorm>, Columns)>,
}

impl ExpertsSpec {
    /// Routed experts alone, as the config describes them.
    pub fn read(loader: &Loader, config: &DecoderConfig, score: Score) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            num_experts_per_tok: Size,
            moe_intermediate_size: Option<Size>,
            norm_topk_prob: Option<bool>,
            routed_scaling_factor: Option<f32>,
        }
        let (own, dense) = (loader.settings.parse::<Config>()?, config.mlp()?);
        let routing = Routing {
            normalize: own.norm_topk_prob.unwrap_or(true),
            scale: own.routed_scaling_factor.unwrap_or(1.0),
            ..Routing::new(own.num_experts_per_tok.get(), score)
        };
        let expert = MlpSpec { inner: own.moe_intermediate_size.map_or(dense.inner, Size::get), ..dense };
        Ok(Self { expert, routing, biased: false, hashed: false, shared: Shared::None, latent: None })
    }

    pub fn load(&self, loader: &mut Loader, prefix: &str, config: &DecoderConfig) -> Result<Box<dyn Feed>> {
        let (name, hidden, backend) = (|part: &str| format!("{prefix}.{part}"), config.hidden(), loader.backend);
        let (count, routing) = self.routing(loader, &name("gate"), config)?;
        let mut input = vec![loader.delicate(&name("gate"), (count + routing.always, hidden))?];

        let expert = MlpSpec { width: self.latent.map_or(hidden, |latent| latent.width), ..self.expert };
        let experts = load_experts(loader, prefix, expert, count, routing)?;
        let (mut shared, gated) = (None, matches!(self.shared, Shared::Gated(_)));
        if let Shared::Plain(inner) | Shared::Gated(inner) = self.shared {
            shared = Some(MlpSpec { inner, ..self.expert }.load(loader, &name("shared_experts"))?);
        }
        if gated {
            input.push(loader.delicate(&name("shared_expert_gate"), (1, hidden))?);
        }
        let mut out_of_latent = None;
        if let Some(Latent { width, normed }) = self.latent {
            input.push(loader.projection(&name("routed_expert_down_proj"), (width, hidden))?);
            let norm = normed.then(|| config.norm(loader, &name("routed_expert_norm"), width)).transpose()?;
            let inputs = loader.seat().deal_channels(width);
            let up = loader.projection(&name("routed_expert_up_proj"), (hidden, inputs))?;
            out_of_latent = Some((Sum::new(loader), norm, Columns::new(loader, up, inputs)?));
        }
        Ok(Box::new(Mixture { input: Split::new(backend, input)?, experts, shared, gated, out_of_latent }))
    }

    /// The number of routed experts, and the whole routing.
    fn routing(&self, loader: &mut Loader, router: &str, config: &DecoderConfig) -> Result<(usize, Routing)> {
        let (always, top_k) = (if let Shared::Routed(count) = self.shared { count } else { 0 }, self.routing.top_k);
        let count = loader.outputs_of(router)?.saturating_sub(always);
        if top_k > count {
            return Err(loader
                .settings
                .error(format!("num_experts_per_tok is {top_k}, and {router} has {count} experts")));
        }
        let mut routing = Routing { always, ..self.routing.clone() };
        if self.hashed {
            routing.table =
                Some(loader.indices(&format!("{router}.tid2eid"), &[config.vocab_size.get(), top_k], count)?);
        } else if self.biased {
            routing.bias = Some(loader.tensor(&format!("{router}.e_score_correction_bias"), &[count])?.to_vec1()?);
        }
        Ok((count, routing))
    }
}

impl Feed for Mixture {
    fn forward(&self, x: &Rows, tokens: &[u32], fused: Fused, ops: &dyn RowOps) -> candle_core::Result<Rows> {
        let mut outputs = self.input.forward(x, Fused { norm: fused.norm, ..Fused::NONE })?;
        let logits = outputs.take()?;
        let with_shared = match &self.shared {
            Some(shared) if self.gated => {
                let y = ops.gate(
                    &shared.forward(x, tokens, Fused { residual: None, ..fused }, ops)?,
                    &outputs.take()?,
                    Gate::Sigmoid,
                )?;
                Some(fused.residual.map_or(Ok(y.clone()), |residual| ops.add(residual, &y))?)
            }
            Some(shared) => Some(shared.forward(x, tokens, fused, ops)?),
            None => fused.residual.cloned(),
        };
        let fused = Fused { residual: with_shared.as_ref(), ..fused };
        let Some((sum, norm, up)) = &self.out_of_latent else { return self.experts.forward(x, &logits, tokens, fused) };
        let mixed = sum.of(Fused::NONE, |fused| self.experts.forward(&outputs.take()?, &logits, tokens, fused))?;
        up.forward_whole(&mixed, Fused { norm: norm.as_ref(), ..fused }, ops)
    }
}
