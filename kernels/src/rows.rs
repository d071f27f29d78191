//! Activations, wherever they are.

use candle_core::{Result, Tensor, bail};

/// A `[count, width]` matrix of `f32`, or some of its columns. Cloning one copies nothing.
///
/// Every back end takes rows that are on the host. A GPU's results stay on the GPU, and may not be computed yet.
#[derive(Clone)]
pub struct Rows(pub(crate) Home);

#[derive(Clone)]
pub(crate) enum Home {
    Host(Tensor),
    #[cfg(gpu)]
    Gpu(crate::gpu::GpuRows),
}

impl Rows {
    pub fn count(&self) -> usize {
        self.dims().0
    }

    pub fn width(&self) -> usize {
        self.dims().1
    }

    pub fn dims(&self) -> (usize, usize) {
        match &self.0 {
            Home::Host(tensor) => tensor.dims2().unwrap_or((1, tensor.elem_count())),
            #[cfg(gpu)]
            Home::Gpu(rows) => (rows.count, rows.width),
        }
    }

    pub fn columns(&self, first: usize, width: usize) -> Result<Self> {
        if first + width > self.width() {
            bail!("rows of {} have no columns {first} to {}", self.width(), first + width);
        }
        match &self.0 {
            Home::Host(tensor) => tensor.narrow(1, first, width).map(Self::from),
            #[cfg(gpu)]
            Home::Gpu(rows) => Ok(rows.columns(first, width).into()),
        }
    }

    /// Cuts the columns into equal parts.
    pub fn split(&self, parts: usize) -> Result<Vec<Self>> {
        let width = self.part_width(parts)?;
        (0..parts).map(|part| self.columns(part * width, width)).collect()
    }

    /// Rows that are on the host, one part after another.
    pub fn stack(parts: &[Tensor]) -> Result<Self> {
        Tensor::cat(parts, 0).map(Self::from)
    }

    /// Waits for a GPU to compute them.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match &self.0 {
            Home::Host(tensor) => Ok(tensor.clone()),
            #[cfg(gpu)]
            Home::Gpu(rows) => rows.download(),
        }
    }

    /// Refuses a width that `parts` doesn't divide.
    pub(crate) fn part_width(&self, parts: usize) -> Result<usize> {
        match self.width().checked_div(parts) {
            Some(width) if width > 0 && width * parts == self.width() => Ok(width),
            _ => bail!("rows of {} can't be cut into {parts} parts", self.width()),
        }
    }

    pub(crate) fn host(&self) -> Result<&Tensor> {
        match &self.0 {
            Home::Host(tensor) => Ok(tensor),
            #[cfg(gpu)]
            Home::Gpu(_) => bail!("these rows are on a GPU"),
        }
    }
}

impl From<Tensor> for Rows {
    fn from(tensor: Tensor) -> Self {
        Self(Home::Host(tensor))
    }
}
