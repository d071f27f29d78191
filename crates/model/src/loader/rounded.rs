//! Keeps matrices that were quantized at load on disk, so that the next start only reads them.
//!
//! A file is named after its matrix's place in the checkpoint, and ends in a checksum that is keyed by the original's
//! contents. So one that is damaged, or is of other weights, is never used, and is replaced.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};
use tallow_kernels::{Bits, Grouped, Levels, Rank, quantize};

use crate::Result;
use crate::checkpoint::Entry;

/// Without calibration data, only small groups stay accurate.
pub const GROUP_SIZE: usize = 32;
/// Part of every checksum's key. It must change when the rounding or the files' layout does.
const METHOD: &str = "tallow rounding 1, in groups of 32";

#[derive(Default)]
pub struct Rounder {
    /// One checkpoint's files, unless none are kept.
    folder: Option<PathBuf>,
    is_writable: bool,
}

impl Rounder {
    pub fn keeping(cache: &Path, checkpoint: &Path, bits: Bits, rank: Option<&Rank>) -> Self {
        let checkpoint = checkpoint.canonicalize().unwrap_or_else(|_| checkpoint.into());
        let name =
            format!("{:.16}-w{}", blake3::hash(checkpoint.as_os_str().as_encoded_bytes()).to_hex(), bits.count());
        let share = rank.map(|rank| format!("-rank-{}-of-{}", rank.index, rank.count)).unwrap_or_default();
        Self { folder: Some(cache.join(name + &share)), is_writable: true }
    }

    pub fn round(&mut self, entry: &Entry, bits: Bits) -> Result<Grouped> {
        let dims = (entry.shape[0], entry.shape[1]);
        let afresh = || Ok(quantize(&entry.floats()?, bits, GROUP_SIZE)?);
        let Some(folder) = &self.folder else { return afresh() };
        let mut original = blake3::Hasher::new_derive_key(METHOD);
        original.update(format!("{} {dims:?} {bits:?}", entry.dtype).as_bytes());
        entry.pieces().try_for_each(|piece| piece.map(|piece| _ = original.update(&piece)))?;
        let (path, key) = (
            folder.join(format!("{:.32}", blake3::hash(entry.place().as_bytes()).to_hex())),
            original.finalize().into(),
        );
        if let Some(kept) = read(&path, &key, bits, dims) {
            return Ok(kept);
        }
        let rounded = afresh()?;
        if self.is_writable
            && let Err(error) = write(folder, &path, &key, &rounded)
        {
            tracing::warn!(%error, "the quantized weights can't be kept in {}", folder.display());
            self.is_writable = false;
            if error.kind() == std::io::ErrorKind::StorageFull {
                // The ledger may need the room.
                drop(std::fs::remove_dir_all(folder));
            }
        }
        Ok(rounded)
    }
}

fn parts(matrix: &Grouped) -> [&[u8]; 3] {
    [cast_slice(&matrix.codes), cast_slice(&matrix.scales), &matrix.zeros]
}

fn checksum(key: &[u8; 32], matrix: &Grouped) -> [u8; 32] {
    parts(matrix).iter().fold(&mut blake3::Hasher::new_keyed(key), |sum, part| sum.update(part)).finalize().into()
}

fn read(path: &Path, key: &[u8; 32], bits: Bits, (outputs, inputs): (usize, usize)) -> Option<Grouped> {
    let (mut file, groups, mut sum) = (std::fs::File::open(path).ok()?, outputs * inputs.div_ceil(GROUP_SIZE), [0; 32]);
    let (mut codes, mut scales, mut zeros) =
        (zeroed_vec(outputs * bits.words(inputs)), zeroed_vec(groups), zeroed_vec(groups));
    for part in [cast_slice_mut(&mut codes), cast_slice_mut(&mut scales), &mut zeros[..], &mut sum] {
        file.read_exact(part).ok()?;
    }
    let group_of_input = Grouped::consecutive(inputs, GROUP_SIZE);
    let matrix = Grouped { levels: Levels::Integers(bits), outputs, group_of_input, codes, scales, zeros };
    (checksum(key, &matrix) == sum).then_some(matrix)
}

/// Needs no lock or rename: a file that is half written fails its checksum.
fn write(folder: &Path, path: &Path, key: &[u8; 32], matrix: &Grouped) -> std::io::Result<()> {
    let mut private = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
    private.recursive(true).create(folder)?;
    let (mut file, sum) = (std::fs::File::create(path)?, checksum(key, matrix));
    parts(matrix).into_iter().chain([&sum[..]]).try_for_each(|part| file.write_all(part))
}
