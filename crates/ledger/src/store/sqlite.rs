//! A ledger in one file, for the processes of one machine.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyConnectOptions;
use tempfile::NamedTempFile;

use super::processes::Process;
use super::{BOOKS, Home, migrate, pool};
use crate::rate::Arrivals;
use crate::{Error, Ledger, Result};

const FILE: &str = "ledger.sqlite";
const DURABLE: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
/// A write reaches the disk soon after its commit.
const QUICK: &str = "PRAGMA synchronous = NORMAL";

pub struct Folder {
    path: PathBuf,
    pub arrivals: Arrivals,
    _process: Process,
}

impl Ledger {
    /// Creates the ledger if there is none, and frees the reservations of processes that have died.
    pub async fn open(folder: &Path) -> Result<Self> {
        Self::open_file(folder).await.map_err(|error| error.at(folder.join(FILE).display()))
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    async fn open_file(folder: &Path) -> Result<Self> {
        let ((process, turn), file) = (Process::join(folder).await?, folder.join(FILE));
        create_private(&file)?;
        let address: AnyConnectOptions =
            format!("sqlite:{}", percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC)).parse()?;
        migrate(&address, DURABLE, &[BOOKS]).await?;
        let connect = |count, settings| pool(count, settings).test_before_acquire(false).connect_with(address.clone());
        let (pool, metering) = (connect(4, DURABLE).await?, connect(1, QUICK).await?);

        let living = process.living()?;
        let holders: Vec<String> =
            sqlx::query_scalar("SELECT DISTINCT process FROM reservations").fetch_all(&pool).await?;
        for dead in holders.iter().filter(|process| !living.contains(process)) {
            sqlx::query("DELETE FROM reservations WHERE process = $1").bind(dead).execute(&pool).await?;
        }
        drop(turn);
        let id = process.id.clone();
        let home = Home::Sqlite(Folder { path: folder.to_owned(), arrivals: Arrivals::default(), _process: process });
        Ok(Self { pool, metering, process: id, home: Arc::new(home) })
    }

    /// Writes a consistent copy, while the ledger stays in use. To restore, put it in an empty data folder.
    pub async fn back_up(&self, to: &Path) -> Result<()> {
        self.folder()?;
        let cannot = |error: std::io::Error| Error::Invalid(format!("can't write {}: {error}", to.display()));
        let to = std::path::absolute(to).map_err(cannot)?;
        let copy = self.copy_to(NamedTempFile::new_in(to.parent().unwrap_or(&to)).map_err(cannot)?).await?;
        copy.persist_noclobber(&to).map(drop).map_err(|failure| cannot(failure.error))
    }

    /// The same copy, as a file with no name.
    pub async fn snapshot(&self) -> Result<File> {
        Ok(self.copy_to(NamedTempFile::new_in(self.folder()?)?).await?.into_file())
    }

    async fn copy_to(&self, copy: NamedTempFile) -> Result<NamedTempFile> {
        let path = copy.path().to_str().ok_or_else(|| Error::Invalid("the path is not valid UTF-8".into()))?;
        sqlx::query("VACUUM INTO $1").bind(path).execute(&self.pool).await?;
        copy.as_file().sync_all()?;
        Ok(copy)
    }

    fn folder(&self) -> Result<&Path> {
        match &*self.home {
            Home::Sqlite(folder) => Ok(&folder.path),
            Home::Postgres(_) => Err(Error::Invalid("this ledger is in PostgreSQL: back it up with pg_dump".into())),
        }
    }
}

/// SQLite gives its other files the same permissions.
fn create_private(path: &Path) -> std::io::Result<()> {
    // Closing any handle to the file would drop the locks that SQLite holds on it in this process.
    if path.exists() {
        return Ok(());
    }
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path).map(drop)
}
