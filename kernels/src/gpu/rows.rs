//! Activations on the device, and the ways that kernels are pointed at operands.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Result, Tensor, TensorId, bail};

use super::abi::{Address, Norm, PREPARE, Prepare, ROW_THREADS, Rotation, Rounded, TILE_INPUTS, Target, View};
use super::driver::Driver;
use super::memory::Loan;
use super::staging::{Key, Staged, bucket};
use super::tiling::Tiling;
use super::{Gpu, lock};
use crate::rows::Home;
use crate::{Angles, RmsNorm, Rows};

#[derive(Clone)]
pub struct GpuRows {
    pub count: usize,
    pub width: usize,
    /// The rows that there is room for, and that grids are sized by.
    pub(super) capacity: usize,
    view: View,
    /// The rows as the last product took them, as the next often takes the same.
    prepared: Arc<Mutex<Option<Prepared>>>,
    _memory: Arc<Loan>,
    gpu: Gpu,
}

/// The weight and `eps` of any norm that was applied, whether it is for warpgroups, and the result.
type Prepared = ((Option<(TensorId, f32)>, bool), Arc<Loan>);

/// How a product wants its input: for each of `blocks` matrices, `inputs` columns in some order, padded.
#[derive(Clone, Copy)]
pub struct InputOrder {
    pub blocks: usize,
    pub inputs: usize,
    /// Null if the order is their own.
    pub columns: Address,
    pub padded: usize,
    pub for_warpgroups: bool,
}

impl InputOrder {
    /// Whether another kernel can write such an input by just rounding its results.
    pub fn is_plain(&self) -> bool {
        self.columns == Address::default() && self.padded == self.inputs
    }
}

impl GpuRows {
    pub fn columns(&self, first: usize, width: usize) -> Self {
        Self { width, view: self.view.shifted(first), prepared: Arc::default(), ..self.clone() }
    }

    pub fn download(&self) -> Result<Tensor> {
        self.gpu.flush(&[])?;
        self.gpu.settle()?;
        read_rows(self.gpu.0.memory.driver.as_ref(), self.view, (self.count, self.width))
    }

    pub(super) fn target(&self) -> Result<Target> {
        Ok(Target { data: self.view.data, width: self.view.stride as usize, count: self.gpu.count(self.count)? })
    }

    pub(super) fn view(&self) -> View {
        self.view
    }

    /// A thread for each element.
    pub(super) fn grid(&self) -> [usize; 3] {
        [self.capacity, self.width.div_ceil(ROW_THREADS), 1]
    }

    /// Where the kernel that writes these rows should also write them in bf16, to save a product preparing them.
    /// Null if they would need padding.
    pub(super) fn prepared_target(&self) -> Result<Rounded> {
        if !self.width.is_multiple_of(TILE_INPUTS) {
            return Ok(Rounded::default());
        }
        let prepared = Arc::new(self.gpu.borrow::<u16>(self.capacity * self.width)?);
        let for_warpgroups = Tiling::Dense(self.capacity).uses_warpgroups(&self.gpu);
        Ok(Rounded { data: lock(&self.prepared).insert(((None, for_warpgroups), prepared)).1.address, for_warpgroups })
    }
}

pub fn read_rows(driver: &dyn Driver, view: View, (count, width): (usize, usize)) -> Result<Tensor> {
    let stride = view.stride as usize;
    let mut values = vec![0f32; count * stride];
    driver.download(view.data, bytemuck::cast_slice_mut(&mut values[..count * stride - (stride - width)]))?;
    Tensor::from_vec(values, (count, stride), &Device::Cpu)?.narrow(1, 0, width)
}

impl From<GpuRows> for Rows {
    fn from(rows: GpuRows) -> Self {
        Self(Home::Gpu(rows))
    }
}

impl View {
    /// Null stays null.
    pub fn shifted(self, first: usize) -> Self {
        if self.data == Address::default() { self } else { Self { data: self.data.skip::<f32>(first), ..self } }
    }
}

impl Gpu {
    pub(super) fn rows(&self, count: usize, width: usize) -> Result<GpuRows> {
        self.rows_within(count, bucket(count), width)
    }

    pub(super) fn rows_within(&self, count: usize, capacity: usize, width: usize) -> Result<GpuRows> {
        if count == 0 {
            bail!("an operation has no rows");
        }
        let memory = Arc::new(self.borrow::<f32>(capacity * width)?);
        let view = View { data: memory.address, stride: width as u64 };
        Ok(GpuRows { count, width, capacity, view, prepared: Arc::default(), _memory: memory, gpu: self.clone() })
    }

    /// Refuses any other shape. Rows on the host go up with the step.
    pub(super) fn view(&self, x: &Rows, count: usize, width: usize) -> Result<View> {
        if x.dims() != (count, width) {
            bail!("expected {count} rows of {width}, and got {} of {}", x.count(), x.width());
        }
        match &x.0 {
            Home::Gpu(rows) if Arc::ptr_eq(&rows.gpu.0, &self.0) => Ok(rows.view),
            Home::Gpu(_) => bail!("these rows belong to another back end"),
            Home::Host(tensor) => {
                let staged = self.stage_once(Key::Tensor(tensor.id()), || {
                    let values = tensor.flatten_all()?.to_vec1::<f32>()?;
                    let address = self.queue().staging.padded.push_numbers(&values, bucket(count) * width)?;
                    Ok(Staged { address, count })
                });
                Ok(View { data: staged?.address, stride: width as u64 })
            }
        }
    }

    pub(super) fn optional_view(&self, x: Option<&Rows>, count: usize, width: usize) -> Result<View> {
        x.map_or(Ok(View::default()), |x| self.view(x, count, width))
    }

    /// A layer's tensor of `rows * width` floats, which stays on the device from now on.
    pub(super) fn constant(&self, tensor: &Tensor, rows: usize, width: usize) -> Result<View> {
        if tensor.elem_count() != rows * width {
            bail!("expected {rows} by {width} values, and got {:?}", tensor.dims());
        }
        let data = match lock(&self.0.constants).entry(tensor.id()) {
            Entry::Occupied(known) => known.get().address,
            Entry::Vacant(new) => new.insert(self.0.memory.upload(&tensor.flatten_all()?.to_vec1::<f32>()?)?).address,
        };
        Ok(View { data, stride: width as u64 })
    }

    pub(super) fn vector(&self, tensor: &Tensor, len: usize) -> Result<Address> {
        Ok(self.constant(tensor, 1, len)?.data)
    }

    pub(super) fn optional_norm(&self, norm: Option<&RmsNorm>, size: usize) -> Result<Norm> {
        norm.map_or(Ok(Norm::default()), |norm| Ok(Norm { weight: self.vector(&norm.weight, size)?, eps: norm.eps }))
    }

    pub(super) fn rotation(&self, Angles { cos, sin }: &Angles, count: usize, head_size: usize) -> Result<Rotation> {
        let pairs = cos.dim(1)?.min(head_size / 2);
        let [cos, sin] = [cos, sin].map(|table| self.view(&table.clone().into(), count, pairs));
        Ok(Rotation { cos: cos?, sin: sin?, pairs })
    }

    /// `x` as a product's input.
    pub(super) fn prepare(&self, x: &Rows, norm: Option<&RmsNorm>, order: InputOrder) -> Result<Arc<Loan>> {
        let (InputOrder { blocks, inputs, columns, padded, for_warpgroups }, count) = (order, x.count());
        let view = self.view(x, count, blocks * inputs)?;
        let recipe = (norm.map(|norm| (norm.weight.id(), norm.eps)), for_warpgroups);
        let (capacity, memo) = match &x.0 {
            Home::Gpu(rows) => (rows.capacity, order.is_plain().then_some(&rows.prepared)),
            Home::Host(_) => (bucket(count), None),
        };
        if let Some((_, prepared)) = memo.and_then(|memo| lock(memo).clone()).filter(|(known, _)| *known == recipe) {
            return Ok(prepared);
        }
        let prepared = Arc::new(self.borrow::<u16>(capacity * blocks * padded)?);
        let (count, norm) = (self.count(count)?, self.optional_norm(norm, blocks * inputs)?);
        let target = Rounded { data: prepared.address, for_warpgroups };
        let args = Prepare { x: view, count, norm, blocks, inputs, columns, padded, prepared: target };
        self.launch(PREPARE, [capacity, blocks, 1], args)?;
        memo.inspect(|memo| *lock(memo) = Some((recipe, Arc::clone(&prepared))));
        Ok(prepared)
    }
}
