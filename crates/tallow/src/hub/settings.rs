//! The variables of Hugging Face's Python client that hf-hub doesn't read as that does.

use std::time::Duration;

use anyhow::{Context, Result};
use hf_hub::HFClient;

pub fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE")
}

/// How long the hub gets to list a revision's files.
pub fn listing_time() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 10)
}

/// How long a download may go without a byte.
pub fn stalling_time() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}

pub fn client() -> Result<HFClient> {
    let mut client = HFClient::builder().retry_max_attempts(3);
    // A secret that was made from a file ends in a line break, and hf-hub would silently send no token.
    if let Ok(token) = std::env::var("HF_TOKEN")
        && !token.trim().is_empty()
        && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")
    {
        client = client.token(token.trim());
    }
    client.build().context("can't set up the hub's client: check HF_ENDPOINT")
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

fn seconds(variable: &str, default: u32) -> Duration {
    let seconds = std::env::var(variable).ok().and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(seconds.unwrap_or(default).into())
}
