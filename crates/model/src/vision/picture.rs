//! Pixels, and what image processors do to them.

use std::f64::consts::PI;

use candle_core::{Device, Result, Tensor};
use serde::Deserialize;

use crate::layers::Positive;

/// The fractional bits of a filter's weights.
const PRECISION: u32 = 22;

#[derive(Clone)]
pub struct Picture {
    pub width: usize,
    pub height: usize,
    /// Red, green and blue, row by row.
    pub rgb: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Filter {
    Bicubic,
    Lanczos,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Normalization {
    pub image_mean: [f32; 3],
    pub image_std: [Positive; 3],
}

impl Picture {
    /// To the last bit as Pillow does it, which rounds after each axis, and shrinks a tall picture's height first.
    pub(super) fn resize(&self, width: usize, height: usize, filter: Filter) -> Self {
        match (width != self.width, self.height.saturating_sub(height)) {
            (false, _) if height == self.height => self.clone(),
            (false, _) => self.resize_down(height, filter),
            (true, lost) if lost > 2 * self.width.saturating_sub(width) => {
                self.resize_down(height, filter).resize_across(width, filter)
            }
            (true, _) => self.resize_across(width, filter).resize(width, height, filter),
        }
    }

    fn resize_across(&self, width: usize, filter: Filter) -> Self {
        let (taps, mut rgb) = (filter.taps(self.width, width), Vec::with_capacity(3 * width * self.height));
        for row in self.rgb.as_chunks::<3>().0.chunks(self.width) {
            for (first, weights) in &taps {
                let mut sums = [0; 3];
                for (pixel, weight) in row[*first..].iter().zip(weights) {
                    sums = std::array::from_fn(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
                }
                rgb.extend(sums.map(to_byte));
            }
        }
        Self { width, height: self.height, rgb }
    }

    fn resize_down(&self, height: usize, filter: Filter) -> Self {
        let (mut sums, mut rgb) = (vec![0; 3 * self.width], Vec::with_capacity(3 * self.width * height));
        for (first, weights) in filter.taps(self.height, height) {
            for (row, weight) in self.rgb.chunks(3 * self.width).skip(first).zip(weights) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
            }
            rgb.extend(sums.iter_mut().map(|sum| to_byte(std::mem::take(sum))));
        }
        Self { width: self.width, height, rgb }
    }

    /// Row by row. Those at the right and bottom edges may be smaller.
    pub(super) fn tiles(&self, width: usize, height: usize) -> Vec<Self> {
        let tile = |band: &[u8], left: usize| {
            let width = width.min(self.width - left);
            let rows: Vec<_> = band.chunks(3 * self.width).map(|row| &row[3 * left..][..3 * width]).collect();
            Self { width, height: rows.len(), rgb: rows.concat() }
        };
        let bands = self.rgb.chunks(3 * self.width * height);
        bands.flat_map(|band| (0..self.width).step_by(width).map(move |left| tile(band, left))).collect()
    }

    /// `[height * width, 3]`, with `padding`, a value on the scale of bytes, where the picture is smaller.
    pub(super) fn normalized(
        &self,
        (width, height): (usize, usize),
        padding: f32,
        by: Normalization,
    ) -> Result<Tensor> {
        let normalize = |pixel: [f32; 3]| -> [f32; 3] {
            std::array::from_fn(|channel| {
                (pixel[channel] / 255.0 - by.image_mean[channel]) / by.image_std[channel].get()
            })
        };
        let mut pixels = vec![normalize([padding; 3]); width * height];
        for (out, row) in pixels.chunks_mut(width).zip(self.rgb.as_chunks::<3>().0.chunks(self.width)) {
            out.iter_mut().zip(row).for_each(|(out, pixel)| *out = normalize(pixel.map(f32::from)));
        }
        Tensor::from_vec(pixels.into_flattened(), ((), 3), &Device::Cpu)
    }
}

/// Joins each square of `side` by `side` cells into one row, in a grid that has a row for each cell.
pub fn fold(grid: &Tensor, columns: usize, side: usize) -> Result<Tensor> {
    let run = side * grid.dim(1)?;
    grid.reshape(((), side, columns / side, run))?.transpose(1, 2)?.reshape(((), side * run))
}

fn to_byte(sum: i32) -> u8 {
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.reach() => 0.0,
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For each new pixel, the first old one that it draws on, and the weights from there on.
    fn taps(self, old: usize, new: usize) -> Vec<(usize, Vec<i32>)> {
        let step = old as f64 / new as f64;
        let (stretch, reach) = (step.max(1.0), self.reach() * step.max(1.0));
        let taps = |index: usize| {
            let centre = (index as f64 + 0.5) * step;
            let sources = (centre - reach + 0.5) as usize..old.min((centre + reach + 0.5) as usize);
            let weights = sources.clone().map(|source| self.weight((source as f64 - centre + 0.5) / stretch));
            let total: f64 = weights.clone().sum();
            (sources.start, weights.map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32).collect())
        };
        (0..new).map(taps).collect()
    }
}
