//! One tensor's bytes in a file.
//!
//! Files are read, not mapped: mapped pages would count against the process while their packed copies are made.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use crate::{Error, Result};

pub const FLOATS: &[Dtype] = &[Dtype::F32, Dtype::F16, Dtype::BF16];
pub const WORDS: &[Dtype] = &[Dtype::I32, Dtype::U32];

pub struct Shard {
    pub path: PathBuf,
    /// A read takes a seek first.
    pub file: Mutex<File>,
}

#[derive(Clone)]
pub struct Entry {
    /// As the file has it.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub(super) shard: Arc<Shard>,
    pub(super) offset: u64,
    /// The bytes between one row and the next, in a part of a matrix.
    pub(super) gap: usize,
}

impl Entry {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    /// Tells it from all others in its checkpoint, even slices of one tensor.
    pub fn place(&self) -> String {
        format!("{} {}", self.name, self.offset)
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::tensor(&self.name, problem)
    }

    /// The slices along its first axis.
    pub fn unstack(&self) -> impl Iterator<Item = Self> {
        let first = Self { shape: self.shape[1..].to_vec(), ..self.clone() };
        (0..self.shape[0])
            .map(move |index| Self { offset: self.offset + (index * first.bytes()) as u64, ..first.clone() })
    }

    /// Some rows and columns of a matrix.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let (bytes, width) = (|elements: usize| elements * self.dtype.bitsize() / 8, self.shape[1]);
        let (offset, gap) =
            (self.offset + bytes(rows.start * width + columns.start) as u64, bytes(width - columns.len()));
        Self { shape: vec![rows.len(), columns.len()], offset, gap, ..self.clone() }
    }

    pub fn float_type(&self) -> DType {
        self.dtype.try_into().unwrap_or(DType::F32)
    }

    /// The bytes a little at a time, so that even the largest tensor's cost no memory.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        const PIECE: usize = 1 << 18;
        self.stretches(if self.gap == 0 { PIECE } else { self.bytes() / self.shape[0] })
    }

    /// Reads `len` bytes at a time, and skips any gap after each.
    fn stretches<T: Pod>(&self, len: usize) -> impl Iterator<Item = Result<Vec<T>>> {
        let read = move |index| self.read_at(index * (len + self.gap), len.min(self.bytes() - index * len));
        (0..self.bytes().div_ceil(len)).map(read)
    }

    pub fn equals(&self, other: &Self) -> Result<bool> {
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        for (own, other) in self.pieces().zip(other.pieces()) {
            if own? != other? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads one of [`FLOATS`], in the type that it is stored in.
    pub fn floats(&self) -> Result<Tensor> {
        match self.dtype {
            Dtype::F16 => self.finite::<f16>(f16::is_finite),
            Dtype::BF16 => self.finite::<bf16>(bf16::is_finite),
            _ => self.finite::<f32>(f32::is_finite),
        }
    }

    pub fn f32s(&self) -> Result<Vec<f32>> {
        Ok(self.floats()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    /// Reads the bytes as a list of `T`.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        if self.gap == 0 {
            return self.read_at(0, self.bytes());
        }
        Ok(self.stretches(self.bytes() / self.shape[0]).collect::<Result<Vec<_>>>()?.concat())
    }

    fn read_at<T: Pod>(&self, start: usize, bytes: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec::<T>(bytes / size_of::<T>());
        let mut file = self.shard.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.offset + start as u64))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(&mut values)))
            .map_err(|error| Error::file(&self.shard.path, error))?;
        Ok(values)
    }

    pub fn not_finite(&self) -> Error {
        self.error("holds a NaN or an infinity")
    }

    fn finite<T: Pod + WithDType>(&self, is_finite: impl Fn(T) -> bool + Sync) -> Result<Tensor> {
        let values = self.read::<T>()?;
        if !values.par_chunks(1 << 16).all(|values| values.iter().fold(true, |all, &value| all & is_finite(value))) {
            return Err(self.not_finite());
        }
        Ok(Tensor::from_vec(values, &self.shape[..], &Device::Cpu)?)
    }
}
