//! Linear layers, MLPs and experts.

use candle_core::{Result, bail};

use super::trial::{reference, values};
use super::weights::FORMATS;
use super::{Case, Trial};
use crate::{Activation, Backend, Fused, GatedMlp, Levels, Projection, Routing, Rows, Weights};

const TOKENS: usize = 50;

pub fn aimed() -> Vec<Case> {
    let products = FORMATS.map(|(name, format)| {
        Case::new(&format!("product_{name}"), move |trial| {
            // For a few rows, with many warps to a strip and with one; for some, with their inputs split; and for each
            // size of tile that takes more.
            let shapes =
                [(3, 40, 4400), (3, 1100, 130), (19, 40, 1100), (40, 20, 1100), (70, 270, 130), (300, 140, 130)];
            for (rows, outputs, inputs) in shapes {
                let part = trial.projection(format, (outputs, inputs), false)?;
                linear(trial, vec![part], rows)?;
            }
            [3, 40].into_iter().try_for_each(|rows| mlp(trial, format, rows))
        })
    });
    let embed = Case::new("embed", |trial| {
        FORMATS.into_iter().try_for_each(|(_, format)| {
            let part = trial.projection(format, (30, 150), true)?;
            lookup(trial, vec![part])
        })
    });
    let experts = Case::new("experts", |trial| {
        let experts = like_experts(trial, 7, 48)?;
        [1, 40].into_iter().try_for_each(|rows| feed_forward(trial, &experts, rows))
    });
    products.into_iter().chain([embed, experts]).collect()
}

pub fn any_linear(trial: &mut Trial) -> Result<()> {
    let (inputs, rows) =
        (trial.one_of([7, 32, 96, 200, 256, 576]), [1, 2, 3, 4, 5, 6, 7, 16, 53, 100][trial.seed % 10]);
    let parts = (0..trial.below(1..4)).map(|_| {
        let outputs = trial.below(1..100);
        trial.any_projection((outputs, inputs))
    });
    let parts = parts.collect::<Result<Vec<_>>>()?;
    lookup(trial, parts.clone())?;
    linear(trial, parts, rows)
}

fn linear(trial: &mut Trial, parts: Vec<Projection>, rows: usize) -> Result<()> {
    let inputs = parts[0].weights.dims()?.1;
    let (tuned, reference) = (trial.backend.linear(parts.clone())?, reference().linear(parts)?);
    // Signs are exact in int8 and in any order, so that integer kernels can be checked to rounding error.
    let signs = trial.tensor(&[rows, inputs])?.sign()?.into();
    let expected = reference.forward(&signs, Fused::NONE)?;
    trial.compare(&tuned.forward(&signs, Fused::NONE)?, &expected, if trial.is_gpu() { 1e-2 } else { 2e-5 })?;

    let (x, norm, residual) = (trial.rows(rows, inputs)?, trial.norm(inputs)?, trial.rows(rows, expected.width())?);
    let fused = Fused { norm: Some(&norm), scale: 0.7, residual: Some(&residual) };
    trial.compare(&tuned.forward(&x, fused)?, &reference.forward(&x, fused)?, 2e-2)?;
    trial.rows_stand_alone(&x, |x| tuned.forward(x, Fused { residual: None, ..fused }))
}

/// Of a round size, so that one product gates its results and writes them as the next takes them.
fn mlp(trial: &mut Trial, format: Option<Levels>, rows: usize) -> Result<()> {
    let weights = trial.mlp((48, 256), Activation::Silu, |trial, dims| trial.projection(format, dims, false))?;
    let (tuned, reference, x) = (trial.backend.mlp(weights.clone())?, reference().mlp(weights)?, trial.rows(rows, 48)?);
    trial.compare(&tuned.forward(&x, Fused::NONE)?, &reference.forward(&x, Fused::NONE)?, 3e-2)
}

fn lookup(trial: &mut Trial, parts: Vec<Projection>) -> Result<()> {
    let count = parts[0].weights.dims()?.0 as u32;
    let (tuned, ids) = (trial.backend.linear(parts.clone())?, [0, count - 1, count / 2]);
    let expected = reference().linear(parts)?.lookup(&ids, 1.5)?;
    trial.compare(&tuned.lookup(&ids, 1.5)?, &expected, if trial.is_gpu() { 4e-3 } else { 0.0 })?;
    if tuned.lookup(&[count], 1.0).and_then(|rows| rows.to_tensor()).is_ok() {
        bail!("a token outside the vocabulary was looked up");
    }
    Ok(())
}

pub fn any_feed_forward(trial: &mut Trial) -> Result<()> {
    let (rows, count, width, inner) =
        (trial.below(1..60), trial.below(1..12), 3 * trial.below(7..33), trial.below(20..150));
    let experts = if trial.seed.is_multiple_of(4) {
        like_experts(trial, count, width)?
    } else {
        let any = |_| {
            let activation = trial.any_activation();
            trial.mlp((width, inner), activation, Trial::any_projection)
        };
        (0..count).map(any).collect::<Result<_>>()?
    };
    feed_forward(trial, &experts, rows)
}

/// In one format and of a round size, as in real models, for which a GPU has faster paths.
fn like_experts(trial: &mut Trial, count: usize, width: usize) -> Result<Vec<GatedMlp>> {
    let ((_, format), activation) = (trial.one_of(FORMATS), trial.any_activation());
    (0..count)
        .map(|_| trial.mlp((width, 128), activation, |trial, dims| trial.projection(format, dims, false)))
        .collect()
}

/// The first expert alone, a block-diagonal matrix, and the mixture.
fn feed_forward(trial: &mut Trial, experts: &[GatedMlp], rows: usize) -> Result<()> {
    let (width, routing) = (experts[0].gate.weights.dims()?.1, trial.any_routing(experts.len(), TOKENS)?);
    let mut blocks = (0..3).map(|_| trial.any_projection((width / 3, width / 3))).collect::<Result<Vec<_>>>()?;
    blocks[1].weights = Weights::Transposed(Box::new(blocks[1].weights.clone()));
    let (x, norm) = (trial.rows(rows, width)?, trial.norm(width)?);
    // As on one of several ranks, some experts may be elsewhere.
    let others = if trial.seed.is_multiple_of(3) { experts.len() / 3 } else { 0 };
    let (here, routing) =
        (&experts[others..experts.len() - others], Routing { elsewhere: (others, others), ..routing });

    let build = |backend: &dyn Backend| -> Result<_> {
        let (mlp, blocks) = (backend.mlp(experts[0].clone())?, backend.blockwise(blocks.clone())?);
        let (mixture, norm) = (backend.experts(here.to_vec(), routing.clone())?, &norm);
        Ok(move |x: &Rows, op: usize| {
            let fused = Fused { norm: Some(norm), scale: 3.0, residual: Some(x) };
            let tokens: Vec<_> =
                values(&x.columns(0, 1)?)?.iter().map(|x| (x.abs() * (TOKENS - 1) as f32) as u32).collect();
            let logits = (x.columns(1, experts.len())?.host()? * 3.0)?.into();
            match op {
                0 => mlp.forward(x, fused),
                1 => blocks.forward(x, fused),
                _ => mixture.forward(x, &logits, &tokens, fused),
            }
        })
    };
    let (tuned, reference) = (build(trial.backend)?, build(&reference())?);
    (0..3).try_for_each(|op| {
        trial.compare(&tuned(&x, op)?, &reference(&x, op)?, 3e-2)?;
        trial.rows_stand_alone(&x, |x| tuned(x, op))
    })
}
