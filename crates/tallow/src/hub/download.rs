//! Files into the cache, each whole or not at all.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use hf_hub::HFError;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::commit::{Commit, FILES_AT_ONCE, File};
use super::{advice, settings};
use crate::progress::Progress;

const ATTEMPTS: u32 = 3;

/// One file's part in the progress of all.
struct Meter {
    all: Arc<Totals>,
    index: usize,
    activity: Notify,
}

struct Totals {
    progress: Progress,
    expected: u64,
    by_file: Vec<AtomicU64>,
}

/// One by one, as hf-hub's snapshots skip a file that isn't served, and keep none of a Xet batch that is interrupted.
pub async fn all(commit: &Commit, files: &[&File], folder: &Path, title: String) -> Result<()> {
    let (expected, by_file) = (files.iter().map(|file| file.size).sum(), files.iter().map(|_| 0.into()).collect());
    let all = Arc::new(Totals { progress: Progress::new(title), expected, by_file });
    let download = async |(index, file): (usize, &&File)| {
        let meter = Arc::new(Meter { all: Arc::clone(&all), index, activity: Notify::new() });
        with_retries(commit, file, folder, &meter).await.with_context(|| format!("can't download {}", file.name))
    };
    stream::iter(files.iter().enumerate()).map(download).buffer_unordered(FILES_AT_ONCE).try_collect().await
}

async fn with_retries(commit: &Commit, file: &File, folder: &Path, meter: &Arc<Meter>) -> Result<()> {
    let mut attempts = 0;
    loop {
        let Err(error) = attempt(commit, file, &folder.join(&file.name), meter).await else { return Ok(()) };
        match error.downcast_ref() {
            Some(HFError::CacheLockTimeout { path }) => {
                tracing::info!("Waiting for another process to download {}", file.name);
                let lock = std::fs::File::open(path)?;
                tokio::task::spawn_blocking(move || lock.lock()).await??;
            }
            Some(cause) if advice::is_lasting(cause) => return Err(error),
            _ => attempts += 1,
        }
        if attempts == ATTEMPTS {
            return Err(error);
        }
    }
}

/// hf-hub stores whatever comes, an error page too, and waits for it without end.
async fn attempt(commit: &Commit, file: &File, path: &Path, meter: &Arc<Meter>) -> Result<()> {
    discard_misfit(path, file)?;
    let download = commit.remote.download_file().filename(&file.name).revision(&commit.hash);
    let stall = async { while timeout(settings::stalling_time(), meter.activity.notified()).await.is_ok() {} };
    tokio::select! {
        outcome = download.progress(Arc::clone(meter)).send() => outcome?,
        () = stall => bail!("nothing came for {:?} (HF_HUB_DOWNLOAD_TIMEOUT)", settings::stalling_time()),
    };
    match discard_misfit(path, file)? {
        Some(size) => bail!("the hub sent {size} bytes in place of its {}", file.size),
        None => Ok(()),
    }
}

/// Removes a file of the wrong size, with the blob that it links to, and returns the size that it had.
fn discard_misfit(path: &Path, file: &File) -> Result<Option<u64>, HFError> {
    let Some(found) = path.metadata().ok().map(|found| found.len()).filter(|&found| found != file.size) else {
        return Ok(None);
    };
    let blob = path.canonicalize()?;
    if file.is_weights() {
        std::fs::remove_file(blob)?;
    } else {
        // It may be an error page, or someone's edit.
        let aside = blob.with_added_extension(format!("{found}.aside"));
        std::fs::rename(blob, &aside)?;
        tracing::warn!("{} differs from the hub's, and is set aside as {}", file.name, aside.display());
    }
    if path.is_symlink() {
        std::fs::remove_file(path)?;
    }
    Ok(Some(found))
}

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        // Xet reports all the time, even while nothing comes, and has deadlines of its own.
        self.activity.notify_one();
        let ProgressEvent::Download(DownloadEvent::Progress { files }) = event else { return };
        let bytes = files.iter().map(|file| file.bytes_completed).sum();
        self.all.by_file[self.index].store(bytes, Relaxed);
        self.all.progress.set(self.all.by_file.iter().map(|bytes| bytes.load(Relaxed)).sum(), self.all.expected);
    }
}
