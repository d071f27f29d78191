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
const LANES: [(usize, usize, usize); 4] = [(0, 64, 512), (128 << 10, 16, 64), (1 << 20, 2, 8), (8 << 20, 1, 2)];
/// The bytes of large requests whose images and files are being read, for one account and for all.
const LAY_BY: (usize, usize) = (256 << 20, 1 << 30);
const READ_TIME: Duration = Duration::from_secs(60);
/// The longest pause of an upload that holds a place in a narrow lane.
const STALL_TIME: Duration = Duration::from_secs(5);
const DRAIN_TIME: Duration = Duration::from_secs(2);

pub struct Intake {
    lanes: [Shares<String>; LANES.len()],
    lay_by: Shares<String>,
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
}

impl Default for Intake {
    fn default() -> Self {
        Self { lanes: LANES.map(|(_, each, all)| Shares::new(each, all)), lay_by: Shares::new(LAY_BY.0, LAY_BY.1) }
    }
}

impl Intake {
    pub async fn read(&self, account: &Account, body: Body) -> Result<Received> {
        let mut is_too_large = body.size_hint().lower() > MAX_BYTES as u64;
        let (mut chunks, mut received, mut time_left) = (body.into_data_stream(), Received::default(), READ_TIME);
        while !is_too_large {
            self.take_places(account, &mut received).await?;
            let patience = if received.bytes.len() >= LANES[2].0 { time_left.min(STALL_TIME) } else { time_left };
            let (start, too_slow) = (Instant::now(), |_| {
                Error::invalid(format!("the body stalled, or took more than {} s to arrive", READ_TIME.as_secs()))
            });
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

    /// For a parsed body that takes `bytes` of memory, and must now wait on other hosts or processes. It leaves the
    /// narrow lanes, where it would hold up other accounts.
    pub fn pull_over(&self, account: &Account, received: &mut Received, bytes: usize) -> Result<()> {
        if received.places.len() > 1 {
            let room = self.lay_by.take_now(account.name().into(), bytes).ok_or_else(busy)?;
            received.bytes = Vec::new();
            received.places.splice(1.., [room]);
        }
        Ok(())
    }

    /// Places go by the bytes that have come, so merely announcing a large body holds up nobody.
    async fn take_places(&self, account: &Account, received: &mut Received) -> Result<()> {
        let needed = LANES.partition_point(|&(size, ..)| size <= received.bytes.len());
        for lane in &self.lanes[received.places.len()..needed] {
            let place = lane.take(account.name().into(), 1, Instant::now() + READ_TIME).await;
            received.places.push(place.ok_or_else(busy)?);
        }
        Ok(())
    }
}

fn busy() -> Error {
    Error::new(ErrorKind::Overloaded, "too many request bodies are being read")
}

/// Throws a refused request's body away as it comes. Most clients look at no reply until they have sent it all, and a
/// body left unread would close the connection under their next request.
pub fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(DRAIN_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
