//! Grouped-query attention. An entry is a key and then a value.

use candle_core::Result;

use super::Gpu;
use super::abi::{Attend, DISTANCE_BIASES, DistanceBiases, Stored};
use super::attention::Reader;
use super::pages::Pages;
use crate::ops::attention::padded;
use crate::{Batch, Capacity, DistanceBias, KvCache, KvShape, Qkv, Rows};

pub struct Cache {
    shape: KvShape,
    pages: Pages,
    reader: Reader,
    gpu: Gpu,
}

impl Cache {
    pub fn new(gpu: &Gpu, shape: KvShape, window: Option<usize>, capacity: Capacity) -> Result<Self> {
        let width = padded(shape.head_dim);
        let reader = Reader::new(gpu, [width, 2 * width, width])?;
        Ok(Self {
            shape,
            pages: Pages::new(gpu, (shape.kv_heads, 2 * width), 1, window, capacity)?,
            reader,
            gpu: gpu.clone(),
        })
    }

    /// `[rows, heads * distances]`
    fn biases(&self, DistanceBias { features, table }: DistanceBias, rows: usize) -> Result<Rows> {
        let (gpu, heads, (rank, distances)) = (&self.gpu, self.shape.heads, table.dims2()?);
        let (features, table) = (gpu.view(features, rows, heads * rank)?, gpu.constant(table, rank, distances)?);
        gpu.fill(DISTANCE_BIASES, (rows, heads * distances), |y| DistanceBiases { features, table, rank, distances, y })
    }
}

impl KvCache for Cache {
    fn attend(&mut self, step: Qkv, batch: &Batch) -> Result<Rows> {
        let (gpu, size, rows) = (&self.gpu, self.shape.head_dim, batch.tokens().len());
        let rotation = step.rotary.map(|angles| gpu.rotation(angles, rows, size)).transpose()?.unwrap_or_default();
        let norm = |index: usize| gpu.optional_norm(step.norms.map(|norms| &norms[index]), size);
        gpu.view(step.queries, rows, self.shape.query_width())?;
        let (queries, _scratch) = gpu.write_queries(step.queries, size, batch)?;
        let writes = [
            Stored { norm: norm(0)?, rotation, ..queries },
            Stored { norm: norm(1)?, rotation, ..self.pages.write(gpu, step.keys, size, batch)? },
            Stored { offset: padded(size), ..self.pages.write(gpu, step.values, size, batch)? },
        ];
        gpu.store(&writes, batch)?;

        let biases = step.bias.map(|bias| self.biases(bias, rows)).transpose()?;
        let width = biases.as_ref().map_or(0, Rows::width);
        let args = Attend {
            queries: queries.table,
            value_offset: padded(size),
            value_width: size,
            scale: step.scale,
            biases: gpu.optional_view(biases.as_ref(), rows, width)?.data,
            distances: width / self.shape.heads,
            ..Attend::default()
        };
        self.reader.attend(gpu, &self.pages, None, args, batch)
    }
}
