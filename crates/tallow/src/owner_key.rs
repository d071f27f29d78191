//! The key that the operator uses.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const VARIABLE: &str = "TALLOW_API_KEY";
const FILE: &str = "owner.key";

pub struct OwnerKey {
    pub secret: String,
    /// A shell expression that gives the key, so that the key itself is never printed.
    pub in_shell: String,
}

impl OwnerKey {
    pub fn find_or_create(data_dir: &Path) -> Result<Self> {
        if let Some(secret) = std::env::var_os(VARIABLE).filter(|secret| !secret.is_empty()) {
            return Self::new(&secret.to_string_lossy(), format!("${VARIABLE}")).context(VARIABLE);
        }
        let path = std::path::absolute(data_dir.join(FILE))?;
        if !path.exists() {
            create(data_dir, &path)
                .with_context(|| format!("can't create {} (choose another --data-dir)", path.display()))?;
        }
        // This drops line ends, a byte-order mark, and the zeros of UTF-16.
        let in_shell = format!("$(LC_ALL=C tr -cd '[:graph:]' < {})", shlex::try_quote(&path.to_string_lossy())?);
        Self::new(&tallow_model::read_text(&path)?, in_shell).with_context(|| path.display().to_string())
    }

    fn new(secret: &str, in_shell: String) -> Result<Self> {
        let secret = secret.trim();
        ensure!(!secret.is_empty(), "the key is empty");
        ensure!(secret.bytes().all(|byte| byte.is_ascii_graphic()), "a key must be one line of ASCII, with no space");
        Ok(Self { secret: secret.to_owned(), in_shell })
    }
}

/// The file appears whole or not at all, and only its owner can read it.
fn create(folder: &Path, path: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}", tallow_ledger::new_secret())?;
    file.as_file().sync_all()?;
    // Another server may have got there first, and then its key is ours too.
    file.persist_noclobber(path).map(drop).or_else(|lost| if path.exists() { Ok(()) } else { Err(lost.error) })
}
