//! Gated MLPs, alone or as routed experts.

use std::borrow::Cow;

use candle_core::{Result, bail};

use super::linear::Operands;
use super::math::add_scaled;
use super::product::Epilogue;
use super::routing::{self, Choice};
use super::simd::Simd;
use super::stack::Stack;
use super::view::View;
use super::{Cpu, matrix_of};
use crate::{Experts, FeedForward, Fused, GatedMlp, Routing, Rows};

struct Mlp {
    hidden: Stack,
    down: Stack,
}

impl<S: Simd> Cpu<S> {
    fn pack_mlp(&self, GatedMlp { gate, up, down, activation }: GatedMlp) -> Result<Mlp> {
        Ok(Mlp { hidden: Stack::gated(gate, up, activation, &self.arena)?, down: Stack::new(vec![down], &self.arena)? })
    }

    /// Runs each MLP on its number of rows, as [`Self::products`] does for stacks.
    fn run_mlps<'x>(
        &self,
        mlps: &[(&Mlp, usize)],
        source: &(dyn Fn(usize) -> Cow<'x, [f32]> + Sync),
        epilogue: Epilogue,
    ) -> Vec<f32> {
        let (hidden_jobs, down_jobs): (Vec<_>, Vec<_>) =
            mlps.iter().map(|&(mlp, rows)| ((&mlp.hidden, rows), (&mlp.down, rows))).unzip();
        let hidden = self.products(&hidden_jobs, source, &|_, _, _| {});
        let width = mlps.first().map_or(0, |(mlp, _)| mlp.hidden.outputs);
        self.products(&down_jobs, &|row| hidden[row * width..][..width].into(), epilogue)
    }
}

pub struct Dense<S> {
    cpu: Cpu<S>,
    mlp: Mlp,
}

impl<S: Simd> Dense<S> {
    pub fn new(cpu: &Cpu<S>, mlp: GatedMlp) -> Result<Self> {
        Ok(Self { cpu: cpu.clone(), mlp: cpu.pack_mlp(mlp)? })
    }
}

impl<S: Simd> FeedForward for Dense<S> {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let x = Operands::new(self.cpu.simd, x, fused, (self.mlp.hidden.inputs, self.mlp.down.outputs))?;
        let y = self.cpu.run_mlps(&[(&self.mlp, x.rows)], &|row| x.row(row), &|row, at, y| x.finish(row, at, y));
        matrix_of(y, self.mlp.down.outputs)
    }
}

pub struct Mixture<S> {
    cpu: Cpu<S>,
    experts: Vec<Mlp>,
    routing: Routing,
}

impl<S: Simd> Mixture<S> {
    pub fn new(cpu: &Cpu<S>, experts: Vec<GatedMlp>, routing: Routing) -> Result<Self> {
        routing.check(experts.len())?;
        let experts: Vec<_> = experts.into_iter().map(|expert| cpu.pack_mlp(expert)).collect::<Result<_>>()?;
        Stack::check_alike(experts.iter().map(|expert| &expert.hidden))?;
        Stack::check_alike(experts.iter().map(|expert| &expert.down))?;
        Ok(Self { cpu: cpu.clone(), experts, routing })
    }

    /// `rows` has each row, normalized, with its choices.
    fn mix(&self, x: &Operands<S>, rows: &[(Cow<[f32]>, Vec<Choice>)]) -> Vec<f32> {
        let (each, width) = (self.routing.top_k + self.routing.always, self.experts[0].down.outputs);
        let expert_of = |choice: usize| {
            let expert = rows[choice / each].1[choice % each].expert.checked_sub(self.routing.elsewhere.0);
            expert.filter(|&expert| expert < self.experts.len())
        };

        // Each expert takes all of its rows at once, so its weights are read once.
        let mut by_expert: Vec<_> =
            (0..rows.len() * each).filter_map(|choice| Some((expert_of(choice)?, choice))).collect();
        by_expert.sort_unstable();
        let runs = by_expert.chunk_by(|a, b| a.0 == b.0);
        let jobs: Vec<_> = runs.map(|run| (&self.experts[run[0].0], run.len())).collect();
        let results = self.cpu.run_mlps(&jobs, &|place| rows[by_expert[place].1 / each].0[..].into(), &|_, _, _| {});

        let mut place_of = vec![None; rows.len() * each];
        by_expert.iter().enumerate().for_each(|(place, &(_, choice))| place_of[choice] = Some(place));
        self.cpu.map_rows(x.rows, width, |row, mixed| {
            for (choice, place) in rows[row].1.iter().zip(&place_of[row * each..]) {
                place.inspect(|place| add_scaled(mixed, choice.share, &results[place * width..]));
            }
            x.finish(row, 0, mixed);
        })
    }
}

impl<S: Simd> Experts for Mixture<S> {
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> Result<Rows> {
        let (simd, Mlp { hidden, down }) = (self.cpu.simd, &self.experts[0]);
        let x = Operands::new(simd, x, fused, (hidden.inputs, down.outputs))?;
        let logits = View::shaped(logits, x.rows, self.routing.experts(self.experts.len()))?;
        if tokens.len() != x.rows {
            bail!("{} tokens for {} rows", tokens.len(), x.rows);
        }
        let prepare = |row| Ok((x.row(row), routing::route(simd, &self.routing, logits.row(row), tokens[row])?));
        let rows = self.cpu.pool.map(x.rows, prepare).into_iter().collect::<Result<Vec<_>>>()?;
        matrix_of(self.mix(&x, &rows), down.outputs)
    }
}
