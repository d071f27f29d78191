//! Parsers run in a process of their own, so that a crash, a hang or a flood of memory costs one request.
//!
//! The child reads a file from its input. It writes the text and succeeds, or writes why not and ends with `REFUSED`.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::file::{Kind, plain_text, within_limit};
use crate::{Error, Result, docx, pdf, refuse};

const REFUSED: u8 = 65;
const MAX_MEMORY: u64 = 1 << 30;
const MAX_TIME: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct FileReader {
    /// Calls [`serve_reader`] when its one argument is [`Self::ARGUMENT`].
    pub program: PathBuf,
    pub time_limit: Duration,
}

impl FileReader {
    pub const ARGUMENT: &str = "read-file";

    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), time_limit: MAX_TIME }
    }

    /// The text of a PDF, a DOCX or a text file, which is in UTF-8 unless it or `charset` says otherwise.
    pub async fn read(&self, bytes: &[u8], charset: Option<&str>) -> Result<String> {
        if Kind::of(bytes)? == Kind::Text {
            return plain_text(bytes, charset);
        }
        let mut command = Command::new(&self.program);
        let kept = ["PATH", "LD_LIBRARY_PATH"].map(|name| Some((name, std::env::var_os(name)?)));
        command.arg(Self::ARGUMENT).env_clear().envs(kept.into_iter().flatten());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn().map_err(Error::Reader)?;
        let run = async {
            if let Some(mut input) = child.stdin.take() {
                // If the child has died, its status says more than this error would.
                drop(input.write_all(bytes).await);
            }
            child.wait_with_output().await
        };
        let Ok(output) = tokio::time::timeout(self.time_limit, run).await else {
            return refuse(format!("is damaged or too complex: reading it took over {:?}", self.time_limit));
        };
        let output = output.map_err(Error::Reader)?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        match output.status.code() {
            Some(0) => Ok(text),
            Some(code) if code == i32::from(REFUSED) => refuse(text),
            _ => refuse(format!(
                "is damaged or too complex: its parser crashed, or needed over {} MiB",
                MAX_MEMORY >> 20
            )),
        }
    }
}

/// The whole life of the child. Call it before any thread starts.
pub fn serve_reader() -> std::io::Result<ExitCode> {
    limit_process();
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let text = Kind::of(&bytes).and_then(|kind| if kind == Kind::Pdf { pdf::text(bytes) } else { docx::text(&bytes) });
    let (text, status) = match text.and_then(within_limit) {
        Ok(text) => (text, ExitCode::SUCCESS),
        Err(error) => (error.to_string(), REFUSED.into()),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    std::io::stdout().flush().map(|()| status)
}

/// The limit on time is for a child whose parent has died. A core dump would put a client's file on disk.
fn limit_process() {
    #[cfg(unix)]
    for (resource, limit) in [
        (rlimit::Resource::DATA, MAX_MEMORY),
        (rlimit::Resource::CPU, 2 * MAX_TIME.as_secs()),
        (rlimit::Resource::CORE, 0),
    ] {
        // It fails only where the limit is already lower.
        drop(resource.set(limit, limit));
    }
}
