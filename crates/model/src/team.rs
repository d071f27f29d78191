//! A model whose layers are split across ranks, which looks like any other to an engine.

use std::sync::Arc;

use candle_core::Context;
use tallow_kernels::{Backend, Batch, Capacity, Ranks, Rows};

use crate::{LayerState, Model, State};

/// Where a model's weights go, if not all to one back end.
#[derive(Clone, Default)]
pub struct Placement {
    pub ranks: Option<Ranks>,
    pub host_experts: Option<HostExperts>,
}

/// For a model that doesn't fit its GPUs.
#[derive(Clone)]
pub struct HostExperts {
    pub cpu: Arc<dyn Backend>,
    /// How many of the layers that have experts, from the first on.
    pub layers: usize,
}

pub struct Team {
    /// One for each rank.
    pub shares: Vec<Box<dyn Model>>,
    pub ranks: Ranks,
}

impl Model for Team {
    fn vocab_size(&self) -> usize {
        self.shares[0].vocab_size()
    }

    fn context_length(&self) -> usize {
        self.shares[0].context_length()
    }

    /// No rank keeps more than the first.
    fn layer_states(&self) -> Vec<LayerState> {
        self.shares[0].layer_states()
    }

    fn new_state(&self, _: &dyn Backend, capacity: Capacity) -> candle_core::Result<State> {
        let members = self.shares.iter().zip(self.ranks.members.iter());
        let states = members.map(|(share, rank)| share.new_state(rank.backend.as_ref(), capacity));
        Ok(State { of_ranks: states.collect::<Result<_, _>>()?, ..State::default() })
    }

    fn forward(&self, batch: &Batch, state: &mut State) -> candle_core::Result<Rows> {
        let parts = self.shares.iter().zip(&mut state.of_ranks).collect();
        let logits = self.ranks.step(parts, |(share, state)| share.forward(batch, state))?;
        logits.into_iter().next().context("the state is not from this model's `new_state`")
    }
}
