//! The conversations kept for `previous_response_id`: in memory alone, and each for its own account.

use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tallow_chat::{Error, Event, Log, Message, Part, Request, Result};
use tallow_engine::CacheScope;

const MAX_BYTES: u64 = 128 << 20;
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

type Key = (CacheScope, String);

/// Those with images are far larger, and are kept apart so that they push out no others.
#[derive(Clone)]
pub struct Conversations {
    plain: Cache<Key, Arc<[Message]>>,
    with_images: Cache<Key, Arc<[Message]>>,
}

/// Follows a request's events, and keeps its conversation if they end well.
pub struct Keeper {
    conversations: Conversations,
    key: Key,
    log: Log,
}

impl Default for Conversations {
    fn default() -> Self {
        let weigh = |_: &Key, messages: &Arc<[Message]>| {
            u32::try_from(messages.iter().map(Message::bytes).sum::<usize>()).unwrap_or(u32::MAX)
        };
        let cache = || Cache::builder().max_capacity(MAX_BYTES).weigher(weigh).time_to_live(LIFETIME);
        let [plain, with_images] = [(); 2].map(|()| cache().eviction_policy(EvictionPolicy::lru()).build());
        Self { plain, with_images }
    }
}

impl Conversations {
    /// Puts the conversation that a request refers to among its messages.
    pub fn recall(&self, scope: CacheScope, request: &mut Request) -> Result<()> {
        let Some(id) = &request.memory.recall else { return Ok(()) };
        let key = (scope, id.clone());
        let earlier = self.plain.get(&key).or_else(|| self.with_images.get(&key)).ok_or_else(|| {
            Error::invalid(format!(
                "previous_response_id `{id}` was not found: it has expired, or was not stored. Send the whole conversation"
            ))
        })?;
        let at = request.memory.instructions.min(request.messages.len());
        request.messages.splice(at..at, earlier.iter().cloned());
        Ok(())
    }

    pub fn keeper(&self, scope: CacheScope, request: Request) -> Option<Keeper> {
        let key = (scope, request.memory.keep_as?);
        let messages = request.messages.into_iter().skip(request.memory.instructions).collect();
        Some(Keeper { conversations: self.clone(), key, log: Log { messages, ..Log::default() } })
    }
}

impl Keeper {
    /// Call it before the client gets the event, so that the next request finds the conversation.
    pub fn record(&mut self, event: &Event) {
        self.log.record(event);
        if let Event::Finished { .. } = event {
            let Log { mut messages, turn } = std::mem::take(&mut self.log);
            let has_images =
                messages.iter_mut().flat_map(Message::parts_mut).any(|part| matches!(part, Part::Image(_)));
            let cache = if has_images { &self.conversations.with_images } else { &self.conversations.plain };
            cache.insert(self.key.clone(), messages.into_iter().chain([Message::Assistant(turn)]).collect());
        }
    }
}
