//! Gated MLPs, alone or as routed experts.

use candle_core::{Result, bail};

use super::abi::*;
use super::bank::{Bank, Input};
use super::memory::{Buffer, address_of};
use super::pack::{Matrix, Part};
use super::staging::bucket;
use super::tiling::{TileSize, Tiling};
use super::{Gpu, GpuRows};
use crate::{Experts, FeedForward, Fused, GatedMlp, RmsNorm, Routing, Rows, Score};

pub struct Mlps {
    /// Only if some gate differs in layout from its other projection. Otherwise the two are interleaved in `hidden`.
    gates: Option<Bank>,
    hidden: Bank,
    down: Bank,
    gpu: Gpu,
}

impl Mlps {
    pub fn new(gpu: &Gpu, mlps: Vec<GatedMlp>) -> Result<Self> {
        let (mut pairs, mut downs) = (Vec::new(), Vec::new());
        for GatedMlp { gate, up, down, activation } in mlps {
            let (gate, up, down) = (Part::new(gate)?, Part::new(up)?, Part::new(down)?);
            if gate.outputs != up.outputs || up.outputs != down.layout.inputs {
                bail!("an MLP's projections don't fit one another");
            }
            pairs.push((gate, up, Some(activation)));
            downs.push((down.into(), None));
        }
        let (gates, hidden): (_, Vec<_>) = if pairs.iter().all(|(gate, up, _)| gate.layout == up.layout) {
            let join = |(gate, up, activation)| (Matrix { parts: vec![gate, up], interleaved: true }, activation);
            (None, pairs.into_iter().map(join).collect())
        } else {
            let apart = pairs.into_iter().map(|(gate, up, activation)| ((gate.into(), None), (up.into(), activation)));
            let (gates, ups): (Vec<_>, _) = apart.unzip();
            (Some(Bank::new(gpu, gates)?), ups)
        };
        Ok(Self { gates, hidden: Bank::new(gpu, hidden)?, down: Bank::new(gpu, downs)?, gpu: gpu.clone() })
    }

    /// `last` has the arguments of the last product, which writes `y`. The first ones also take `sources`.
    fn run(
        &self,
        (x, norm): (&Rows, Option<&RmsNorm>),
        y: &GpuRows,
        tiling: Tiling,
        last: Product,
        sources: Address,
    ) -> Result<()> {
        let (gpu, x, inner) = (&self.gpu, Input::Rows(x, norm), self.hidden.outputs);
        let inner_rows = || gpu.rows_within(y.count, y.capacity, inner);
        let mut first = Product { row_tiles: last.row_tiles, sources, scale: 1.0, ..Product::default() };
        let gates = self.gates.as_ref().map(|bank| -> Result<_> {
            let gates = inner_rows()?;
            bank.multiply(x, tiling, Product { y: gates.target()?, ..first })?;
            Ok(gates)
        });
        let gates = gates.transpose()?;
        first.gates = gates.as_ref().map(GpuRows::view).unwrap_or_default();

        if self.down.takes_plain_input() {
            let hidden = gpu.borrow::<u16>(y.capacity * inner)?;
            let shape = Target { data: Address::default(), width: inner, ..last.y };
            let next_x = Rounded { data: hidden.address, for_warpgroups: tiling.uses_warpgroups(gpu) };
            self.hidden.multiply(x, tiling, Product { y: shape, next_x, ..first })?;
            self.down.multiply(Input::Prepared(hidden.address), tiling, last)
        } else {
            let hidden = inner_rows()?;
            self.hidden.multiply(x, tiling, Product { y: hidden.target()?, ..first })?;
            self.down.multiply(Input::Rows(&hidden.into(), None), tiling, last)
        }
    }
}

impl FeedForward for Mlps {
    fn forward(&self, x: &Rows, fused: Fused) -> Result<Rows> {
        let (y, last) = self.gpu.outputs(x, self.down.outputs, fused)?;
        self.run((x, fused.norm), &y, Tiling::Dense(y.capacity), last, Address::default())?;
        Ok(y.into())
    }
}

pub struct Mixture {
    mlps: Mlps,
    /// The arguments that are the same in every step.
    route: Route,
    /// How many tokens the routing table has, if there is one.
    table_tokens: Option<usize>,
    _tables: [Option<Buffer>; 2],
}

impl Mixture {
    pub fn new(gpu: &Gpu, experts: Vec<GatedMlp>, routing: Routing) -> Result<Self> {
        routing.check(experts.len())?;
        let count = routing.experts(experts.len());
        let Routing { top_k, cap, score, bias, table, always, normalize, scale, elsewhere } = routing;
        let table_tokens = table.as_ref().map(|table| table.len() / top_k);
        let bias = bias.map(|bias| gpu.0.memory.upload(&bias)).transpose()?;
        let table = table.map(|table| gpu.0.memory.upload(&table)).transpose()?;
        let route = Route {
            experts: count,
            routed: count - always,
            first_here: elsewhere.0,
            here: experts.len(),
            top_k,
            each: top_k + always,
            cap: cap.unwrap_or(0.0),
            scoring: match score {
                Score::Softmax => Scoring::Softmax,
                Score::Sigmoid => Scoring::Sigmoid,
                Score::SqrtSoftplus => Scoring::SqrtSoftplus,
            },
            bias: address_of(&bias),
            table: address_of(&table),
            normalize,
            tiny: Routing::TINY,
            scale,
            arrivals: gpu.0.arrivals.address,
            ..Route::default()
        };
        Ok(Self { mlps: Mlps::new(gpu, experts)?, route, table_tokens, _tables: [bias, table] })
    }

    /// Tiles that suit the rows that an expert gets on average, and as many as any routing could need.
    fn tiles(&self, choices: usize) -> (TileSize, usize) {
        let sizes = TileSize::all(&self.mlps.gpu);
        let too_small = sizes.partition_point(|size| choices > size.rows() * self.route.experts);
        let size = sizes[too_small.min(sizes.len() - 1)];
        (size, choices.min(self.route.here + choices / size.rows()))
    }
}

impl Experts for Mixture {
    fn forward(&self, x: &Rows, logits: &Rows, tokens: &[u32], fused: Fused) -> Result<Rows> {
        let (gpu, Route { experts, each, .. }) = (&self.mlps.gpu, self.route);
        let (rows, width, choices) = (x.count(), self.mlps.down.outputs, bucket(x.count()) * each);
        if tokens.len() != rows {
            bail!("{} tokens for {rows} rows", tokens.len());
        }
        let (size, tiles) = self.tiles(choices);
        let (lists, row_tiles) = (gpu.borrow::<[i32; 4]>(choices)?, gpu.borrow::<[i32; 3]>(tiles)?);
        let [chosen, shares, places, sources] = [0, 1, 2, 3].map(|list| lists.address.skip::<i32>(list * choices));
        let tokens = self.table_tokens.map(|limit| gpu.queue().staging.push_tokens(tokens, limit)).transpose()?;
        let route = Route {
            logits: gpu.view(logits, rows, experts)?,
            count: gpu.count(rows)?,
            tokens: tokens.unwrap_or_default(),
            chosen,
            shares,
            places,
            sources,
            row_tiles: row_tiles.address,
            tile_rows: size.rows(),
            tile_count: tiles,
            ..self.route
        };
        let grid = [bucket(rows).div_ceil(ROUTE_THREADS / WARP), 1, 1];
        gpu.queue().push(EXPERTS_ROUTE, grid, experts * size_of::<i32>(), route)?;

        let results = gpu.rows_within(rows * each, choices, width)?;
        let last = Product { row_tiles: row_tiles.address, scale: 1.0, y: results.target()?, ..Product::default() };
        self.mlps.run((x, fused.norm), &results, Tiling::Routed { size, tiles }, last, sources)?;
        let (scale, residual) = (fused.scale, gpu.optional_view(fused.residual, rows, width)?);
        gpu.fill(EXPERTS_MIX, (rows, width), |y| Mix {
            results: results.view(),
            places,
            shares,
            each,
            scale,
            residual,
            y,
        })
    }
}
