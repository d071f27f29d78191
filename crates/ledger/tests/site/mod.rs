//! An empty place for a ledger: a folder, or a PostgreSQL server of its own.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tallow_ledger::Ledger;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub struct Site {
    folder: TempDir,
    port: u16,
    url: Option<String>,
}

impl Site {
    pub fn sqlite() -> Self {
        Self { folder: TempDir::new().unwrap(), port: 0, url: None }
    }

    pub fn postgres() -> Self {
        let mut site = Self::sqlite();
        site.port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        site.url = Some(site.start());
        site
    }

    pub async fn open(&self) -> Ledger {
        match &self.url {
            Some(url) => Ledger::connect(url, 3).await.unwrap(),
            None => Ledger::open(self.folder.path()).await.unwrap(),
        }
    }

    pub fn url(&self) -> &str {
        self.url.as_ref().unwrap()
    }

    pub fn start(&self) -> String {
        let output = self.script("start").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    pub fn stop(&self) {
        self.script("stop").status().unwrap();
    }

    fn script(&self, command: &str) -> Command {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/postgres"));
        script.arg(command).arg(self.folder.path()).arg(self.port.to_string());
        script
    }

    pub async fn wire(&self) -> Arc<Wire> {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.port);
        let url = self.url().replace(&port.to_string(), &listener.local_addr().unwrap().port().to_string());
        let wire = Arc::new(Wire { url, is_armed: false.into(), is_silent: false.into(), breaks: 0.into() });
        let own = Arc::clone(&wire);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&own).carry(client, port));
            }
        });
        wire
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.url.iter().for_each(|_| self.stop());
    }
}

/// A way to the server that can fail at the worst moment.
pub struct Wire {
    pub url: String,
    is_armed: AtomicBool,
    is_silent: AtomicBool,
    breaks: AtomicUsize,
}

impl Wire {
    pub fn break_after_next_commit(&self) {
        self.is_armed.store(true, SeqCst);
    }

    /// Connections still open and answer pings, and no query's rows come back.
    pub fn fall_silent(&self) {
        self.is_silent.store(true, SeqCst);
    }

    pub fn breaks(&self) -> usize {
        self.breaks.load(SeqCst)
    }

    async fn carry(self: Arc<Self>, client: TcpStream, port: u16) -> std::io::Result<()> {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", port)).await?.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
        let mut answer = [0; 4096];
        while let length @ 1.. = from_server.read(&mut answer).await? {
            let says = |word: &[u8]| answer[..length].windows(word.len()).any(|part| part == word);
            if says(b"SELECT") && self.is_silent.load(SeqCst) {
                return std::future::pending().await;
            }
            if says(b"COMMIT") && self.is_armed.swap(false, SeqCst) {
                self.breaks.fetch_add(1, SeqCst);
                break;
            }
            to_client.write_all(&answer[..length]).await?;
        }
        Ok(())
    }
}
