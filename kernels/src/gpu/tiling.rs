//! How a product is cut into blocks, and which kernel they run.

use super::abi::*;
use super::{ARRIVAL_COUNTERS, Gpu};

/// A split must have enough work to pay for adding it to the others.
const LEAST_SPLIT_TILES: usize = 4;
const MOST_SPLITS: usize = 8;
/// What a thread needs for [`TileSize::Many`], roughly.
const MANY_REGISTERS: usize = 200;
/// The warps on each multiprocessor that fill it, for a few rows; and the blocks that do, for some.
const FEW_FILL: usize = 16;
const SOME_FILL: usize = 3;

/// How the rows of a product are cut into tiles.
#[derive(Clone, Copy)]
pub enum Tiling {
    /// Up to this many rows, in order.
    Dense(usize),
    /// As `Product::row_tiles` lists them.
    Routed { size: TileSize, tiles: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub enum TileSize {
    Few,
    Some,
    Many,
    // For Hopper's warpgroups, by their rows.
    Grouped64,
    Grouped128,
    Grouped256,
}

pub struct Plan {
    pub size: TileSize,
    /// Groups of strips, and tiles of rows.
    pub grid: [usize; 2],
    /// How many blocks share the inputs of each output.
    pub splits: usize,
    /// As `Product::strip_shift`.
    pub strip_shift: usize,
}

impl Tiling {
    /// It doesn't depend on the weights, so whatever writes a product's input can tell what order that should have.
    pub fn uses_warpgroups(self, gpu: &Gpu) -> bool {
        match self {
            Self::Dense(rows) => gpu.0.properties.has_warpgroups && rows > SOME_ROWS,
            Self::Routed { size, .. } => size.is_grouped(),
        }
    }

    /// For `blocks` matrices side by side.
    pub fn plan(self, gpu: &Gpu, weights: &Matrices, blocks: usize) -> Plan {
        let units = gpu.0.properties.multiprocessors;
        let whole = |size: TileSize| {
            let down = match self {
                Self::Dense(rows) => rows.div_ceil(size.rows()),
                Self::Routed { tiles, .. } => tiles,
            };
            // Each warp has its own work to begin and end, so no more share a strip than it takes to fill the device.
            let sharers = (FEW_FILL * units).div_ceil(weights.strips * down * blocks).min(weights.strip_tiles);
            let sharers = if size == TileSize::Few { sharers.next_power_of_two().min(FEW_WARPS) } else { 1 };
            let grid = [weights.strips.div_ceil(size.strips() / sharers), down];
            Plan { size, grid, splits: 1, strip_shift: sharers.ilog2() as usize }
        };
        let rows = match self {
            Self::Routed { size, .. } => return whole(size),
            Self::Dense(rows) => rows,
        };
        let count = |size| whole(size).grid.iter().product::<usize>() * blocks;
        let most_splits = |size: TileSize| {
            let allowed = count(size) <= ARRIVAL_COUNTERS && size.rows() <= MOST_SPLIT_ROWS;
            if allowed { (weights.strip_tiles / LEAST_SPLIT_TILES).clamp(1, MOST_SPLITS) } else { 1 }
        };
        let sizes = TileSize::all(gpu);
        if self.uses_warpgroups(gpu) {
            let splittings = |&size| (1..=most_splits(size)).map(move |splits| Plan { splits, ..whole(size) });
            let plans = sizes.iter().filter(|size| size.is_grouped()).flat_map(splittings);
            let time = |plan: &Plan| (count(plan.size) * plan.splits).div_ceil(units) * plan.block_clocks(weights);
            plans.min_by_key(time).unwrap_or(whole(TileSize::Grouped64))
        } else if rows <= FEW_ROWS {
            whole(TileSize::Few)
        } else if rows > SOME_ROWS && sizes.contains(&TileSize::Many) && count(TileSize::Many) >= units {
            whole(TileSize::Many)
        } else {
            let wanted = SOME_FILL * units / count(TileSize::Some);
            Plan { splits: wanted.clamp(1, most_splits(TileSize::Some)), ..whole(TileSize::Some) }
        }
    }
}

impl Plan {
    /// An estimate for a block of warpgroups. Only the tensor cores' eight clocks for a row of a tile are no guess.
    fn block_clocks(&self, weights: &Matrices) -> usize {
        const LATENCY: usize = 2000;
        let (rows, tiles) = (self.size.rows(), weights.strip_tiles.div_ceil(self.splits));
        let (unpacking, multiplying, writing) = (300 * tiles, 8 * rows * tiles, LATENCY + 20 * rows);
        let joining = if self.splits > 1 { LATENCY + 10 * rows * self.splits } else { 0 };
        unpacking + multiplying + joining + writing
    }
}

impl TileSize {
    /// Those that a GPU uses, smallest first.
    pub fn all(gpu: &Gpu) -> &'static [Self] {
        match &gpu.0.properties {
            gpu if gpu.has_warpgroups => &[Self::Few, Self::Some, Self::Grouped64, Self::Grouped128, Self::Grouped256],
            gpu if gpu.registers() >= MANY_REGISTERS => &[Self::Few, Self::Some, Self::Many],
            _ => &[Self::Few, Self::Some],
        }
    }

    fn is_grouped(self) -> bool {
        !matches!(self, Self::Few | Self::Some | Self::Many)
    }

    pub fn rows(self) -> usize {
        match self {
            Self::Few => FEW_ROWS,
            Self::Some => SOME_ROWS,
            Self::Many => MANY_ROWS,
            Self::Grouped64 => 64,
            Self::Grouped128 => 128,
            Self::Grouped256 => 256,
        }
    }

    pub fn strips(self) -> usize {
        match self {
            Self::Few => FEW_WARPS,
            Self::Some => SOME_STRIPS,
            Self::Many => MANY_STRIPS,
            _ => GROUPED_STRIPS,
        }
    }

    pub fn shared_bytes(self, gpu: &Gpu) -> usize {
        let stages = if gpu.0.properties.copies_ahead() { PRODUCT_STAGES } else { 1 };
        let inputs = match self {
            Self::Few => return FEW_WARPS * STRIP_OUTPUTS * FEW_ROWS * size_of::<f32>(),
            Self::Some | Self::Many => stages * self.rows() * STAGED_INPUTS * size_of::<u16>(),
            _ => GROUPED_STAGES * self.rows() * TILE_INPUTS * size_of::<u16>() + SWIZZLE_BYTES,
        };
        // The sums then take the place of the inputs.
        inputs.max(self.rows() * (self.strips() * STRIP_OUTPUTS + SUMS_PADDING) * size_of::<f32>())
    }

    pub fn kernel(self, format: Format) -> Kernel<Product> {
        // In the order of the sizes.
        let kernels = match format {
            Format::Int3 => [
                PRODUCT_INT3_FEW,
                PRODUCT_INT3_SOME,
                PRODUCT_INT3_MANY,
                PRODUCT_INT3_64,
                PRODUCT_INT3_128,
                PRODUCT_INT3_256,
            ],
            Format::Int4 => [
                PRODUCT_INT4_FEW,
                PRODUCT_INT4_SOME,
                PRODUCT_INT4_MANY,
                PRODUCT_INT4_64,
                PRODUCT_INT4_128,
                PRODUCT_INT4_256,
            ],
            Format::Int8 => [
                PRODUCT_INT8_FEW,
                PRODUCT_INT8_SOME,
                PRODUCT_INT8_MANY,
                PRODUCT_INT8_64,
                PRODUCT_INT8_128,
                PRODUCT_INT8_256,
            ],
            Format::E2m1 => [
                PRODUCT_E2M1_FEW,
                PRODUCT_E2M1_SOME,
                PRODUCT_E2M1_MANY,
                PRODUCT_E2M1_64,
                PRODUCT_E2M1_128,
                PRODUCT_E2M1_256,
            ],
            Format::E4m3 => [
                PRODUCT_E4M3_FEW,
                PRODUCT_E4M3_SOME,
                PRODUCT_E4M3_MANY,
                PRODUCT_E4M3_64,
                PRODUCT_E4M3_128,
                PRODUCT_E4M3_256,
            ],
            Format::Bf16 => [
                PRODUCT_BF16_FEW,
                PRODUCT_BF16_SOME,
                PRODUCT_BF16_MANY,
                PRODUCT_BF16_64,
                PRODUCT_BF16_128,
                PRODUCT_BF16_256,
            ],
        };
        kernels[self as usize]
    }
}
