//! Reads request bodies, within limits on each and on all of them together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures::StreamExt;
use tallow_chat::{Error, ErrorKind, Result};
use tallow_service::{Account, Share, Shares};
use tokio::time::{Instant, timeout};

const MAX_BYTES: usize = 32 << 20;
/// Tokenizing can take fifty times a body's size, so the larger a body, the fewer of its kind are let in at once.
/// Each lane is the size from which a body needs a place in it, one account's places, and all of its places.
/// A body is worked on by one of tokio's 512 blocking threads, and the first lane leaves some for running requests.
const LANES: [(usize, usize, usize); 4] = [(0, 64, 384), (128 << 10, 16, 64), (1 << 20, 2, 8), (8 << 20, 1, 2)];
/// The memory of large requests that have not ended: the size from which one counts, one account's share, and all of it.
const MEMORY: (usize, usize, usize) = (1 << 20, 512 << 20, 2 << 30);
const READ_TIME: Duration = Duration::from_secs(60);
/// The longest pause of an upload that holds a place in a narrow lane.
const STALL_TIME: Duration = Duration::from_secs(5);
const DRAIN_TIME: Duration = Duration::from_secs(2);

pub struct Intake {
    lanes: [Shares<String>; LANES.len()],
    memory: Shares<String>,
}

/// Keep it until the body has become a prompt.
#[derive(Default)]
pub struct Received {
    bytes: Vec<u8>,
    places: Vec<Share>,
}

impl Received {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// For a parsed body that must now wait on other hosts or processes, and would hold up other accounts' uploads. It
    /// keeps only the places that its text needs.
    pub fn shrink_to(&mut self, text_bytes: usize) {
        self.bytes = Vec::new();
        self.places.truncate(lanes_for(text_bytes));
    }
}

impl Default for Intake {
    fn default() -> Self {
        Self { lanes: LANES.map(|(_, each, all)| Shares::new(each, all)), memory: Shares::new(MEMORY.1, MEMORY.2) }
    }
}

impl Intake {
    pub async fn read(&self, account: &Account, body: Body) -> Result<Received> {
        let mut is_too_large = body.size_hint().lower() > MAX_BYTES as u64;
        let (mut chunks, mut received, mut time_left) = (body.into_data_stream(), Received::default(), READ_TIME);
        while !is_too_large {
            self.take_places(account, &mut received).await?;
            let patience = if received.bytes.len() >= LANES[2].0 { time_left.min(STALL_TIME) } else { time_left };
            let (start, too_slow) = (Instant::now(), |_| too_slow(patience < time_left));
            let Some(chunk) = timeout(patience, chunks.next()).await.map_err(too_slow)? else { return Ok(received) };
            received
                .bytes
                .extend_from_slice(&chunk.map_err(|error| Error::invalid(format!("the body broke off: {error}")))?);
            (is_too_large, time_left) = (received.bytes.len() > MAX_BYTES, time_left.saturating_sub(start.elapsed()));
        }
        discard(Body::from_stream(chunks));
        Err(Error::new(
            ErrorKind::BodyTooLarge,
            format!("the request body is over the limit of {} MiB", MAX_BYTES >> 20),
        ))
    }

    /// For a parsed body, any part of which may be kept until its reply has ended, or for a large reply.
    pub fn hold(&self, account: &Account, bytes: usize) -> Result<Option<Share>> {
        let full = || Error::new(ErrorKind::Overloaded, "too many large requests are under way");
        (bytes >= MEMORY.0).then(|| self.memory.take_now(account.name().into(), bytes).ok_or_else(full)).transpose()
    }

    /// Places go by the bytes that have come, so merely announcing a large body holds up nobody.
    async fn take_places(&self, account: &Account, received: &mut Received) -> Result<()> {
        for lane in &self.lanes[received.places.len()..lanes_for(received.bytes.len())] {
            let place = lane.take(account.name().into(), 1, Instant::now() + READ_TIME).await;
            let busy = || Error::new(ErrorKind::Overloaded, "too many request bodies are being read");
            received.places.push(place.ok_or_else(busy)?);
        }
        Ok(())
    }
}

fn lanes_for(bytes: usize) -> usize {
    LANES.partition_point(|&(size, ..)| size <= bytes)
}

fn too_slow(has_stalled: bool) -> Error {
    let (what, time) = if has_stalled { ("stalled for", STALL_TIME) } else { ("took more than", READ_TIME) };
    Error::new(ErrorKind::BodyTooSlow, format!("the body's upload {what} {time:?}"))
}

/// Throws a refused request's body away as it comes. Most clients look at no reply until they have sent it all, and a
/// body left unread would close the connection under their next request.
pub fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(DRAIN_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
