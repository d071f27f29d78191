//! What the hub has at one revision.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFError, HFRepository, RepoTypeModel};
use tallow_model::MAX_HEADER_BYTES;
use tokio::time::timeout;

use super::{Repository, settings};
use crate::source::check_contents;

pub const FILES_AT_ONCE: usize = 8;

pub struct Commit {
    pub remote: HFRepository<RepoTypeModel>,
    pub hash: String,
    /// Those that a checkpoint is made of.
    pub files: Vec<File>,
}

pub struct File {
    pub name: String,
    pub size: u64,
}

impl Commit {
    pub async fn look_up(repository: &Repository) -> Result<Self> {
        let remote = settings::client()?.model(&repository.owner, &repository.name);
        let list = async {
            let hash = remote.info().revision(&repository.revision).send().await?.sha;
            let hash = hash.filter(|hash| !hash.is_empty() && hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
            let hash = hash.ok_or_else(|| HFError::malformed_response("the commit"))?;
            let entries: Vec<_> = remote.list_tree().revision(&hash).send()?.try_collect().await?;
            Ok::<_, HFError>((hash, entries))
        };
        let (hash, entries) = timeout(settings::listing_time(), list).await??;
        let file = |entry| match entry {
            RepoTreeEntry::File { path, size, .. } => Some(File { name: path, size }),
            RepoTreeEntry::Directory { .. } => None,
        };
        let mut files: Vec<_> = entries.into_iter().filter_map(file).collect();
        check_contents(&files.iter().map(|file| file.name.as_str()).collect::<Vec<_>>())?;
        files.retain(File::is_wanted);
        Ok(Self { remote, hash, files })
    }

    /// Writes the configs to `folder`, and each safetensors file as far as the end of its header.
    pub async fn write_headers(&self, folder: &Path) -> Result<()> {
        let write = async |file: &File| {
            let length = match file.is_weights() {
                true => {
                    let prefix = self.start_of(file, 8).await?;
                    8 + prefix.try_into().map_or(0, u64::from_le_bytes).min(MAX_HEADER_BYTES)
                }
                false => file.size,
            };
            Ok(std::fs::write(folder.join(&file.name), self.start_of(file, length).await?)?)
        };
        let files = self.files.iter().filter(|file| file.is_weights() || file.is_config());
        stream::iter(files).map(write).buffer_unordered(FILES_AT_ONCE).try_collect().await
    }

    /// A server may answer a range with the whole file, so this stops reading by itself.
    async fn start_of(&self, file: &File, length: u64) -> Result<Vec<u8>> {
        let (length, patience, mut start) = (length.min(file.size), settings::stalling_time(), Vec::new());
        ensure!(length > 0, "{} is empty", file.name);
        let request = self.remote.download_file_stream().filename(&file.name).revision(&self.hash).range(0..length);
        let (_, mut chunks) = timeout(patience, request.send()).await??;
        while start.len() < length as usize {
            start.extend(
                timeout(patience, chunks.try_next()).await??.with_context(|| format!("{} is cut short", file.name))?,
            );
        }
        start.truncate(length as usize);
        Ok(start)
    }
}

impl File {
    pub fn is_weights(&self) -> bool {
        self.name.ends_with(".safetensors")
    }

    fn is_config(&self) -> bool {
        self.name.ends_with("config.json") || self.name.ends_with(".index.json")
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        folder.join(&self.name).metadata().is_ok_and(|found| found.len() == self.size)
    }

    /// `consolidated` files are a second copy of the weights.
    fn is_wanted(&self) -> bool {
        let name = self.name.as_str();
        let is_of_use =
            self.is_weights() || name.ends_with(".json") || ["chat_template.jinja", "tiktoken.model"].contains(&name);
        is_of_use && !name.contains(['/', '\\']) && !name.starts_with("consolidated") && name != "trainer_state.json"
    }
}
