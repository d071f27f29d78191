//! The tensors in a folder's safetensors files, each of which is claimed exactly once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::entry::{Entry, Shard};
use super::read_json;
use crate::{Error, Result};

/// The limit that the safetensors format sets.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Shards {
    unclaimed: BTreeMap<String, Entry>,
    total_bytes: u64,
    claimed_bytes: u64,
}

impl Shards {
    /// With `headers_only`, a file may also end after its header.
    pub fn open(folder: &Path, headers_only: bool) -> Result<Self> {
        let mut shards = Self { unclaimed: BTreeMap::new(), total_bytes: 0, claimed_bytes: 0 };
        for path in shard_paths(folder)? {
            let (file, header, start) = read_header(&path, headers_only).map_err(|error| Error::file(&path, error))?;
            let shard = Arc::new(Shard { path, file: file.into() });
            for (name, info) in header.tensors() {
                let (shape, offset) = (info.shape.clone(), start.saturating_add(info.data_offsets.0 as u64));
                shards.insert(
                    name.clone(),
                    Entry { name, dtype: info.dtype, shape, shard: shard.clone(), offset, gap: 0 },
                )?;
            }
            shards.total_bytes = shards.total_bytes.saturating_add(header.data_len() as u64);
        }
        Ok(shards)
    }

    /// Gives each tensor the name that it is asked for by from now on. Errors still call it what its file does.
    pub fn rename(&mut self, rename: impl Fn(String) -> String) -> Result<()> {
        std::mem::take(&mut self.unclaimed).into_iter().try_for_each(|(name, entry)| self.insert(rename(name), entry))
    }

    /// Bytes claimed so far, and in all.
    pub fn progress(&self) -> (u64, u64) {
        (self.claimed_bytes, self.total_bytes)
    }

    pub fn has(&self, name: &str) -> bool {
        self.unclaimed.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&Entry> {
        self.unclaimed.get(name).ok_or_else(|| missing(name))
    }

    pub fn unclaimed(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.unclaimed.values()
    }

    pub fn dims2(&self, name: &str) -> Result<(usize, usize)> {
        let entry = self.get(name)?;
        match entry.shape[..] {
            [rows, columns] => Ok((rows, columns)),
            ref shape => Err(entry.error(format!("has shape {shape:?}, where a matrix was expected"))),
        }
    }

    pub fn discard(&mut self, name: &str) {
        self.unclaimed.remove(name);
    }

    pub fn discard_all(&mut self, is_spare: impl Fn(&str) -> bool) {
        self.unclaimed.retain(|name, _| !is_spare(name));
    }

    /// Takes a tensor that has one of `types` and this shape.
    pub fn claim(&mut self, name: &str, types: &[Dtype], shape: &[usize]) -> Result<Entry> {
        let entry = self.unclaimed.remove(name).ok_or_else(|| missing(name))?;
        if !types.contains(&entry.dtype) {
            return Err(entry.error(format!("has type {}, where one of {types:?} was expected", entry.dtype)));
        }
        if entry.shape != shape {
            return Err(entry.error(format!("has shape {:?}, but the config implies {shape:?}", entry.shape)));
        }
        self.claimed_bytes = self.claimed_bytes.saturating_add(entry.bytes() as u64);
        Ok(entry)
    }

    fn insert(&mut self, name: String, entry: Entry) -> Result<()> {
        let shard = Arc::clone(&entry.shard);
        match self.unclaimed.insert(name, entry) {
            Some(twin) => Err(twin.error(format!("is there twice: {} has it again", shard.path.display()))),
            None => Ok(()),
        }
    }
}

fn missing(name: &str) -> Error {
    Error::tensor(name, "is missing from the checkpoint")
}

/// The open file, its header, and where its data starts.
fn read_header(path: &Path, headers_only: bool) -> Result<(File, Metadata, u64), Box<dyn std::error::Error>> {
    let mut file = File::open(path)?;
    let (size, mut prefix) = (file.metadata()?.len(), [0; 8]);
    file.read_exact(&mut prefix).map_err(|_| format!("is truncated: it has only {size} bytes"))?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES {
        return Err("is not a safetensors file (a Git LFS pointer, perhaps)".into());
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header).map_err(|_| "is truncated within its header")?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|error| format!("has a bad header: {error}"))?;
    let data_start = 8 + header_bytes;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if size != expected && !(headers_only && size == data_start) {
        let state = if size < expected { "truncated" } else { "damaged" };
        return Err(format!("is {state}: it has {size} bytes, and its header describes {expected}").into());
    }
    Ok((file, header, data_start))
}

fn shard_paths(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let (index, single) = (folder.join("model.safetensors.index.json"), folder.join("model.safetensors"));
    if index.exists() {
        let stays_within = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
        let locate = |file: &String| match Path::new(file).components().all(stays_within) {
            true => Ok(folder.join(file)),
            false => Err(Error::file(&index, format!("names `{file}`, which is outside its folder"))),
        };
        let paths: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.values().map(locate).collect::<Result<_>>()?;
        // As in transformers, an index that an earlier export left behind gives way to a single file.
        if paths.contains(&single) || !single.exists() {
            return Ok(paths);
        }
    }
    if single.exists() {
        return Ok([single].into());
    }
    // AutoGPTQ names its file after its settings.
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let is_shard = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "safetensors");
    let paths: BTreeSet<_> = entries.flatten().map(|entry| entry.path()).filter(is_shard).collect();
    if paths.is_empty() { Err(Error::file(folder, "holds no .safetensors file")) } else { Ok(paths) }
}
