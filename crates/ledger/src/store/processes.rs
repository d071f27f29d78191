//! Which processes are using a ledger. Each locks a file, and the system unlocks it however the process ends.

use std::fs::{File, TryLockError};
use std::io::Result;
use std::path::{Path, PathBuf};

const FOLDER: &str = "running";
const TURN: &str = "turn";

pub struct Process {
    pub id: String,
    folder: PathBuf,
    _lock: File,
}

impl Process {
    /// Until the second value is dropped, no other process can join.
    pub async fn join(data_folder: &Path) -> Result<(Self, File)> {
        let folder = data_folder.join(FOLDER);
        let join = move || {
            std::fs::create_dir_all(&folder)?;
            let turn = File::create(folder.join(TURN))?;
            turn.lock()?;
            let id = super::new_process_id();
            let lock = File::create_new(folder.join(&id))?;
            lock.lock()?;
            Ok((Self { id, folder, _lock: lock }, turn))
        };
        tokio::task::spawn_blocking(join).await?
    }

    /// The ids of those that are running. Clears away the files of the others.
    pub fn living(&self) -> Result<Vec<String>> {
        let mut living = Vec::new();
        for entry in std::fs::read_dir(&self.folder)? {
            let entry = entry?;
            match File::open(entry.path())?.try_lock() {
                Ok(()) => std::fs::remove_file(entry.path())?,
                Err(TryLockError::WouldBlock) => living.push(entry.file_name().to_string_lossy().into_owned()),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(living)
    }
}
