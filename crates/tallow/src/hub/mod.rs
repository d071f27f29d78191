//! Checkpoints from the Hugging Face hub, kept in its usual cache.

mod advice;
mod commit;
mod download;
mod settings;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commit::Commit;
use tallow_model::LoadOptions;

const DEFAULT_REVISION: &str = "main";
const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tiktoken.model"];

#[derive(PartialEq)]
pub struct Repository {
    owner: String,
    name: String,
    /// A branch, a tag or a commit.
    revision: String,
}

impl Repository {
    /// Reads `owner/name` or `owner/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = id.split_once('/')?;
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_revision = revision.split('/').all(|part| !["", ".", ".."].contains(&part));
        (is_name(owner) && is_name(name) && is_revision).then(|| Self {
            owner: owner.into(),
            name: name.into(),
            revision: revision.into(),
        })
    }

    pub fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    /// Brings the cached copy up to date, and returns its folder. Without the hub, a whole cached copy will do.
    ///
    /// Before any weights are downloaded, `vet` is shown a folder of the configs and the tensors' headers.
    pub async fn fetch(&self, vet: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let folder = self.or_cached(self.update(vet)).await?;
        tracing::info!("Using {}@{}", self.id(), folder.file_name().unwrap_or_default().display());
        Ok(folder)
    }

    /// Returns a folder with at least the configs and the tensors' headers: `scratch`, or else the cached copy.
    pub async fn fetch_headers(&self, scratch: &Path) -> Result<PathBuf> {
        let fetch = async { Commit::look_up(self).await?.write_headers(scratch).await.map(|()| scratch.into()) };
        self.or_cached(fetch).await
    }

    async fn update(&self, vet: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let commit = Commit::look_up(self).await?;
        let folder = self.snapshot(&commit.hash);
        let (weights, texts): (Vec<_>, Vec<_>) =
            commit.files.iter().filter(|file| !file.is_in(&folder)).partition(|file| file.is_weights());
        // A template's absence can't be seen offline, and a shard's can. So the weights come last.
        download::all(&commit, &texts, &folder, format!("Downloading the configs of {self}")).await?;
        if !weights.is_empty() {
            // This look is only to save time: loading checks it all again.
            if let Ok(scratch) = tempfile::tempdir()
                && commit.write_headers(scratch.path()).await.is_ok()
            {
                vet(scratch.path())?;
            }
            download::all(&commit, &weights, &folder, format!("Downloading {self}")).await?;
        }
        // Until now the revision has led to the old copy, which is whole.
        if self.cached_hash() != commit.hash {
            let path = self.reference();
            let write =
                std::fs::create_dir_all(path.with_file_name("")).and_then(|()| std::fs::write(&path, &commit.hash));
            write.map_err(hf_hub::HFError::Io)?;
        }
        Ok(folder)
    }

    async fn or_cached(&self, from_hub: impl Future<Output = Result<PathBuf>>) -> Result<PathBuf> {
        if settings::is_offline() {
            let cached =
                self.cached().context("HF_HUB_OFFLINE is set, and the cached copy is not whole or not usable")?;
            return cached.with_context(|| format!("{self} has not been downloaded, and HF_HUB_OFFLINE is set"));
        }
        let failure = match from_hub.await {
            Ok(folder) => return Ok(folder),
            Err(failure) => advice::explain(failure, self),
        };
        let warn = |error: &anyhow::Error| tracing::warn!("the cached copy of {self} can't stand in: {error:#}");
        let Ok(Some(folder)) = self.cached().inspect_err(warn) else { return Err(failure) };
        tracing::warn!("can't update {self}, so the cached copy is used: {failure:#}");
        Ok(folder)
    }

    fn cached(&self) -> Result<Option<PathBuf>> {
        let folder = self.snapshot(&self.cached_hash());
        if !folder.is_dir() {
            return Ok(None);
        }
        tallow_model::inspect(&folder, LoadOptions::default())?;
        ensure!(TOKENIZERS.iter().any(|name| folder.join(name).exists()), "it has no tokenizer");
        Ok(Some(folder))
    }

    /// A commit has no reference, and stands for itself.
    fn cached_hash(&self) -> String {
        let hash = std::fs::read_to_string(self.reference()).ok().filter(|hash| !hash.trim().is_empty());
        hash.map_or_else(|| self.revision.clone(), |hash| hash.trim().into())
    }

    fn reference(&self) -> PathBuf {
        self.cache().join("refs").join(&self.revision)
    }

    fn snapshot(&self, hash: &str) -> PathBuf {
        self.cache().join("snapshots").join(hash)
    }

    fn cache(&self) -> PathBuf {
        hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.id()),
            revision => write!(f, "{}@{revision}", self.id()),
        }
    }
}
