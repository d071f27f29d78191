//! Checkpoints as they lie on disk. Every format ends here, decoded to [`tallow_kernels::Weights`].

mod compressed;
mod entry;
mod format;
mod gptq;
mod layer;
mod minifloat;
mod rules;
mod shards;
mod window;

use std::path::Path;

pub use entry::{Entry, FLOATS};
pub use format::{Format, refuse_mlx};
pub use layer::Form;
use serde::de::DeserializeOwned;
pub use shards::{MAX_HEADER_BYTES, Shards};
pub use window::{Window, stack_outputs};

use crate::{Error, Result};

/// Reads a text file, to the same result whatever byte-order mark and line ends an editor has given it.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.replace("\r\n", "\n")),
        _ => Err(Error::file(path, "is not text in a known encoding: save it as UTF-8")),
    }
}

/// Reads one of a checkpoint's JSON files. An error names the file and the field.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let mut json = serde_json::Deserializer::from_str(&text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| Error::file(path, error))?;
    json.end().map(|()| value).map_err(|error| Error::file(path, error))
}

/// Swaps the axes of a `[rows, columns]` table.
fn transpose<T: Copy + Default + Send + Sync>(table: &[T], columns: usize) -> Vec<T> {
    use rayon::prelude::*;
    // A cache line's worth of columns at a time, so that each line of the source is read once.
    const BAND: usize = 16;
    let rows = table.len() / columns;
    let mut swapped = vec![T::default(); table.len()];
    swapped.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, out)| {
        for (row, source) in table.chunks_exact(columns).enumerate() {
            out.chunks_exact_mut(rows).zip(&source[band * BAND..]).for_each(|(out, &value)| out[row] = value);
        }
    });
    swapped
}
