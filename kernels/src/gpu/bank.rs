//! Matrices of one size on the device, and products with them.
//!
//! A bank is one linear layer, the blocks of a block-diagonal one, or one projection of all experts. Its matrices
//! nearly always share a layout, and then take one launch.

use candle_core::{Context, Result, bail};

use super::Gpu;
use super::abi::*;
use super::memory::{Buffer, address_of};
use super::pack::Matrix;
use super::rows::InputOrder;
use super::tiling::{Plan, Tiling};
use crate::{Activation, RmsNorm, Rows};

pub struct Bank {
    pub inputs: usize,
    pub outputs: usize,
    classes: Vec<Class>,
    bias: Option<Buffer>,
    gpu: Gpu,
}

/// The matrices that have one layout and one activation.
struct Class {
    format: Format,
    weights: Matrices,
    gating: Gating,
    columns: Option<Buffer>,
    places: Option<Buffer>,
    _tiles: Buffer,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Rows(&'a Rows, Option<&'a RmsNorm>),
    /// Written by another product. Only for a bank that [`Bank::takes_plain_input`].
    Prepared(Address),
}

impl Bank {
    pub fn new(gpu: &Gpu, matrices: impl IntoIterator<Item = (Matrix, Option<Activation>)>) -> Result<Self> {
        let matrices: Vec<_> = matrices.into_iter().collect();
        let dims = |matrix: &Matrix| (matrix.outputs(), matrix.layout().inputs);
        let (outputs, inputs) = dims(&matrices.first().context("there are no matrices")?.0);
        if outputs * inputs == 0 || matrices.iter().any(|(matrix, _)| dims(matrix) != (outputs, inputs)) {
            bail!("matrices that work together must have one size, and not be empty");
        }
        let (mut left, mut classes) = (Vec::from_iter(0..matrices.len()), Vec::new());
        while let Some(&first) = left.first() {
            let kind = |index: usize| (matrices[index].0.layout(), matrices[index].1);
            let members: Vec<_> = left.extract_if(.., |&mut index| kind(index) == kind(first)).collect();
            classes.push(Class::new(gpu, &matrices, &members)?);
        }

        let biases = matrices.iter().flat_map(|(matrix, _)| {
            let bias = |row| matrix.source(row).and_then(|(part, output)| Some(part.bias.as_ref()?[output]));
            (0..matrix.strips() * STRIP_OUTPUTS).map(move |row| bias(row).unwrap_or(0.0))
        });
        let is_biased = matrices.iter().flat_map(|(matrix, _)| &matrix.parts).any(|part| part.bias.is_some());
        let bias = is_biased.then(|| gpu.0.memory.upload(&biases.collect::<Vec<f32>>())).transpose()?;
        Ok(Self { inputs, outputs, classes, bias, gpu: gpu.clone() })
    }

    pub fn takes_plain_input(&self) -> bool {
        self.classes.iter().all(|class| class.order(1, self.inputs, false).is_plain())
    }

    /// `args` says where the results go, how they are finished, and what any routed tiles are.
    pub fn multiply(&self, x: Input, tiling: Tiling, args: Product) -> Result<()> {
        let (gpu, blocks) = (&self.gpu, args.blocks.max(1));
        for class in &self.classes {
            let (x, _prepared) = match x {
                Input::Prepared(address) => (address, None),
                Input::Rows(x, norm) => {
                    let prepared =
                        gpu.prepare(x, norm, class.order(blocks, self.inputs, tiling.uses_warpgroups(gpu)))?;
                    (prepared.address, Some(prepared))
                }
            };
            let Plan { size, grid: [across, down], splits, strip_shift } = tiling.plan(gpu, &class.weights, blocks);
            let block_sums = size.rows() * size.strips() * STRIP_OUTPUTS;
            let partials =
                gpu.borrow::<f32>(if splits > 1 { across * down * blocks * splits * block_sums } else { 0 })?;
            let args = Product {
                weights: class.weights,
                places: address_of(&class.places),
                bias: address_of(&self.bias),
                x,
                blocks,
                gating: class.gating,
                outputs: self.outputs,
                strip_shift,
                splits,
                partials: partials.address,
                arrivals: gpu.0.arrivals.address,
                ..args
            };
            gpu.queue().push(
                size.kernel(class.format),
                [across, down, blocks * splits],
                size.shared_bytes(gpu),
                args,
            )?;
        }
        Ok(())
    }

    /// Rows of the first matrix.
    pub fn lookup(&self, ids: &[u32], limit: usize, scale: f32) -> Result<Rows> {
        let (gpu, Class { format, weights, columns, .. }) = (&self.gpu, &self.classes[0]);
        let (y, ids) = (gpu.rows(ids.len(), self.inputs)?, gpu.queue().staging.push_tokens(ids, limit)?);
        let args =
            Embed { weights: *weights, format: *format, columns: address_of(columns), ids, scale, y: y.target()? };
        gpu.launch(EMBED, [y.capacity, 1, 1], args)?;
        Ok(y.into())
    }
}

impl Class {
    fn new(gpu: &Gpu, all: &[(Matrix, Option<Activation>)], members: &[usize]) -> Result<Self> {
        let (memory, matrices) = (&gpu.0.memory, Vec::from_iter(members.iter().map(|&index| &all[index].0)));
        let layout = matrices[0].layout();
        let tiling = layout.tiling(&matrices);
        let matrix_bytes = tiling.strips * tiling.strip_tiles * tiling.tile_bytes;
        let tiles = memory.allocate(matrices.len() * matrix_bytes)?;
        for (place, matrix) in matrices.iter().enumerate() {
            memory
                .driver
                .upload(tiles.address.skip::<u8>(place * matrix_bytes), bytemuck::cast_slice(&matrix.pack(&tiling)))?;
        }
        let places = (0..all.len()).map(|index| members.binary_search(&index).map_or(-1, |place| place as i32));
        Ok(Self {
            format: layout.format,
            weights: Matrices { tiles: tiles.address, ..tiling },
            gating: all[members[0]].1.map(gating).unwrap_or_default(),
            columns: layout.columns.as_ref().map(|columns| memory.upload(columns)).transpose()?,
            places: (members.len() < all.len()).then(|| memory.upload(&places.collect::<Vec<_>>())).transpose()?,
            _tiles: tiles,
        })
    }

    fn order(&self, blocks: usize, inputs: usize, for_warpgroups: bool) -> InputOrder {
        InputOrder {
            blocks,
            inputs,
            columns: address_of(&self.columns),
            padded: self.weights.strip_tiles * TILE_INPUTS,
            for_warpgroups,
        }
    }
}

fn gating(activation: Activation) -> Gating {
    let (curve, gate_limit, up_limit) = match activation {
        Activation::Silu => (Curve::Silu, 0.0, 0.0),
        Activation::ClampedSilu { limit } => (Curve::ClampedSilu, limit, limit),
        Activation::Situ { gate_cap, up_cap } => (Curve::Situ, gate_cap, up_cap.unwrap_or(0.0)),
    };
    Gating { curve, gate_limit, up_limit }
}
