use candle_core::{Result, Tensor};
use candle_nn::ops::{sigmoid, softmax};

use super::{around, linear::project, soft_cap, softplus};
use crate::{Activation, Experts, FeedForward, Fused, GatedMlp, Routing, Rows, Score};

impl FeedForward for GatedMlp {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        around(x, fused, |x| {
            let (gate, up) = (project(&self.gate, x)?, project(&self.up, x)?);
            let hidden = match self.activation {
                Activation::Silu => gate.silu()? * up,
                Activation::ClampedSilu { limit } => gate.minimum(limit)?.silu()? * up.clamp(-limit, limit)?,
                Activation::Situ { gate_cap, up_cap } => {
                    soft_cap(&gate, Some(gate_cap))? * sigmoid(&gate)? * soft_cap(&up, up_cap)?
                }
            };
            project(&self.down, &hidden?)
        })
    }
}

pub struct Mixture {
    pub experts: Vec<GatedMlp>,
    pub routing: Routing,
}

impl Mixture {
    /// Each row's share for every expert that is here.
    fn shares(&self, logits: &Tensor, tokens: &[u32]) -> Result<Tensor> {
        let (routing, device) = (&self.routing, logits.device());
        let count = routing.experts(self.experts.len());
        let (logits, routed) = (soft_cap(logits, routing.cap)?, count - routing.always);
        let scores = match routing.score {
            Score::Softmax => softmax(&logits, 1)?,
            Score::Sigmoid => sigmoid(&logits)?,
            Score::SqrtSoftplus => softplus(&logits)?.sqrt()?,
        };
        let chosen = if let Some(table) = &routing.table {
            let table = Tensor::new(&table[..], device)?.reshape(((), routing.top_k))?;
            table.index_select(&Tensor::new(tokens, device)?, 0)?
        } else {
            let bias = Tensor::new(routing.bias.clone().unwrap_or(vec![0.0; routed]), device)?;
            scores.narrow(1, 0, routed)?.broadcast_add(&bias)?.arg_sort_last_dim(false)?.narrow(1, 0, routing.top_k)?
        };
        let times_chosen = scores.zeros_like()?.scatter_add(
            &chosen.contiguous()?,
            &Tensor::ones(chosen.shape(), scores.dtype(), device)?,
            1,
        )?;
        let always = Tensor::from_iter((0..count).map(|expert| f32::from(expert >= routed)), device)?;
        let mut shares = (scores * times_chosen.broadcast_add(&always)?)?;
        if routing.normalize {
            shares = shares.broadcast_div(&(shares.sum_keepdim(1)? + f64::from(Routing::TINY))?)?;
        }
        shares.narrow(1, routing.elsewhere.0, self.experts.len())? * f64::from(routing.scale)
    }
}

impl Experts for Mixture {
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> Result<Rows> {
        let shares = self.shares(logits.host()?, tokens)?;
        around(x, fused, |x| {
            self.experts.iter().enumerate().try_fold(x.zeros_like()?, |sum, (index, expert)| {
                sum + expert
                    .forward(&x.clone().into(), Fused::NONE)?
                    .host()?
                    .broadcast_mul(&shares.narrow(1, index, 1)?)?
            })
        })
    }
}
