//! The few forms that every checkpoint format is decoded to.

use candle_core::{DType, Device, Result, Tensor, bail};

/// A place that holds no input.
pub(crate) const PADDING: u32 = u32::MAX;

/// A matrix with one row for each output.
#[derive(Clone)]
pub enum Weights {
    /// `[outputs, inputs]` in `f32`, `f16` or `bf16`.
    Float(Tensor),
    Grouped(Grouped),
    /// Another matrix, with its inputs and outputs swapped.
    Transposed(Box<Weights>),
    /// A matrix of which only the header has been read. Nothing can be computed with it.
    Unread {
        outputs: usize,
        inputs: usize,
    },
}

impl Weights {
    /// `(outputs, inputs)`
    pub fn dims(&self) -> Result<(usize, usize)> {
        match self {
            Self::Float(tensor) => tensor.dims2(),
            Self::Grouped(grouped) => Ok((grouped.outputs, grouped.inputs())),
            Self::Transposed(weights) => weights.dims().map(|(outputs, inputs)| (inputs, outputs)),
            &Self::Unread { outputs, inputs } => Ok((outputs, inputs)),
        }
    }

    pub(crate) fn outputs(&self, outputs: &[u32]) -> Result<Self> {
        let (count, inputs) = self.dims()?;
        if outputs.iter().any(|&output| output as usize >= count) {
            bail!("the matrix has only {count} outputs");
        }
        match self {
            Self::Float(tensor) => tensor.index_select(&Tensor::new(outputs, tensor.device())?, 0).map(Self::Float),
            Self::Grouped(grouped) => Ok(Self::Grouped(grouped.outputs(outputs))),
            Self::Transposed(_) => bail!("outputs must be selected before a matrix is transposed"),
            Self::Unread { .. } => Ok(Self::Unread { outputs: outputs.len(), inputs }),
        }
    }

    pub fn to_f32(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Float(tensor) => tensor.to_device(device)?.to_dtype(DType::F32),
            Self::Grouped(grouped) => Tensor::from_vec(grouped.dequantize(), self.dims()?, device),
            Self::Transposed(weights) => weights.to_f32(device)?.t()?.contiguous(),
            Self::Unread { .. } => bail!("the weights have not been read"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    Three = 3,
    Four = 4,
    Eight = 8,
}

impl Bits {
    pub const ALL: [Self; 3] = [Self::Three, Self::Four, Self::Eight];

    pub fn count(self) -> usize {
        self as usize
    }

    pub fn max_code(self) -> u8 {
        u8::MAX >> (8 - self.count())
    }

    /// The 32-bit words that a stream of `codes` codes fills.
    pub fn words(self, codes: usize) -> usize {
        (codes * self.count()).div_ceil(32)
    }

    /// Reads the first `codes.len()` codes of a little-endian bit stream.
    pub fn unpack(self, stream: &[u32], codes: &mut [u8]) {
        let mask = self.max_code();
        // Eight codes fill a whole number of bytes at any width.
        for (bytes, codes) in bytemuck::cast_slice::<u32, u8>(stream).chunks(self.count()).zip(codes.chunks_mut(8)) {
            let eight = bytes.iter().rfold(0, |eight, &byte| eight << 8 | u64::from(byte));
            for (i, code) in codes.iter_mut().enumerate() {
                *code = (eight >> (i * self.count())) as u8 & mask;
            }
        }
    }

    /// The inverse of [`Self::unpack`].
    pub fn pack(self, codes: &[u8], stream: &mut [u32]) {
        let bytes = bytemuck::cast_slice_mut::<u32, u8>(stream);
        for (bytes, codes) in bytes.chunks_mut(self.count()).zip(codes.chunks(8)) {
            let eight = codes.iter().rfold(0, |eight, &code| eight << self.count() | u64::from(code));
            bytes.iter_mut().zip(eight.to_le_bytes()).for_each(|(byte, packed)| *byte = packed);
        }
    }
}

impl std::str::FromStr for Bits {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        let named = |bits: &Self| name.eq_ignore_ascii_case(&format!("w{}", bits.count()));
        Self::ALL.into_iter().find(named).ok_or_else(|| format!("`{name}` is not one of w8, w4 and w3"))
    }
}

/// The numbers that codes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// Unsigned integers: the codes themselves.
    Integers(Bits),
    /// 4-bit floats, as in MXFP4.
    E2m1,
    /// 8-bit floats. The two codes for NaN must not occur.
    E4m3,
}

impl Levels {
    pub fn bits(self) -> Bits {
        match self {
            Self::Integers(bits) => bits,
            Self::E2m1 => Bits::Four,
            Self::E4m3 => Bits::Eight,
        }
    }

    pub fn of(self, code: u8) -> f32 {
        let (exponent_bits, mantissa_bits) = match self {
            Self::Integers(_) => return code.into(),
            Self::E2m1 => (2, 1),
            Self::E4m3 => (4, 3),
        };
        let field = |shift: u32, bits: u32| i32::from(code) >> shift & ((1 << bits) - 1);
        let (exponent, bias) = (field(mantissa_bits, exponent_bits), (1 << (exponent_bits - 1)) - 1);
        let significand = field(0, mantissa_bits) + (i32::from(exponent > 0) << mantissa_bits);
        let sign = 1 - 2 * field(exponent_bits + mantissa_bits, 1);
        (sign * significand) as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits as i32)
    }
}

/// Codes, with `weight = (level - zero) * scale` for each output and group of inputs.
#[derive(Clone)]
pub struct Grouped {
    pub levels: Levels,
    pub outputs: usize,
    /// The group of each input. Groups need be neither consecutive nor of one size.
    pub group_of_input: Vec<u32>,
    /// A bit stream for each output, padded to a whole word.
    pub codes: Vec<u32>,
    /// `[outputs, groups]`
    pub scales: Vec<f32>,
    /// `[outputs, groups]`, and all zero unless the levels are integers.
    pub zeros: Vec<u8>,
}

impl Grouped {
    /// The `group_of_input` of groups that follow one another; the last may be short.
    pub fn consecutive(inputs: usize, group_size: usize) -> Vec<u32> {
        (0..inputs).map(|input| (input / group_size) as u32).collect()
    }

    pub fn inputs(&self) -> usize {
        self.group_of_input.len()
    }

    pub fn groups(&self) -> usize {
        self.scales.len() / self.outputs
    }

    /// Sorts the inputs by group, and pads each group to whole blocks with [`PADDING`]. Returns the input at each
    /// place, and the group of each block.
    pub(crate) fn in_blocks(&self, block: usize) -> (Vec<u32>, Vec<usize>) {
        let group = |input: &u32| self.group_of_input[*input as usize] as usize;
        let (mut inputs, mut order, mut groups) = (Vec::from_iter(0..self.inputs() as u32), Vec::new(), Vec::new());
        inputs.sort_by_key(group);
        for members in inputs.chunk_by(|a, b| group(a) == group(b)) {
            order.extend(members);
            order.resize(order.len().next_multiple_of(block), PADDING);
            groups.resize(order.len() / block, group(&members[0]));
        }
        (order, groups)
    }

    /// Writes one output's codes to `codes`, a byte each.
    pub fn unpack_row(&self, output: usize, codes: &mut [u8]) {
        let (bits, inputs) = (self.levels.bits(), self.inputs());
        bits.unpack(&self.codes[output * bits.words(inputs)..][..bits.words(inputs)], &mut codes[..inputs]);
    }

    fn outputs(&self, outputs: &[u32]) -> Self {
        fn rows<T: Copy>(table: &[T], width: usize, rows: &[u32]) -> Vec<T> {
            rows.iter().map(|&row| &table[row as usize * width..][..width]).collect::<Vec<_>>().concat()
        }
        Self {
            levels: self.levels,
            outputs: outputs.len(),
            group_of_input: self.group_of_input.clone(),
            codes: rows(&self.codes, self.levels.bits().words(self.inputs()), outputs),
            scales: rows(&self.scales, self.groups(), outputs),
            zeros: rows(&self.zeros, self.groups(), outputs),
        }
    }

    fn dequantize(&self) -> Vec<f32> {
        let mut codes = vec![0; self.inputs()];
        let mut weights = Vec::with_capacity(self.outputs * self.inputs());
        for output in 0..self.outputs {
            self.unpack_row(output, &mut codes);
            weights.extend(codes.iter().zip(&self.group_of_input).map(|(&code, &group)| {
                let at = output * self.groups() + group as usize;
                (self.levels.of(code) - f32::from(self.zeros[at])) * self.scales[at]
            }));
        }
        weights
    }
}
