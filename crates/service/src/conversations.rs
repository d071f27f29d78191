//! The conversations kept for `previous_response_id`: in memory alone, and each for its own account.

use std::sync::Arc;

use tallow_chat::{Error, Event, Log, Message, Part, Request, Result};
use tallow_engine::CacheScope;

use crate::shelves::Shelves;

const MAX_BYTES: usize = 128 << 20;

/// Those with images are far larger, and are kept apart so that they push out no others.
pub struct Conversations {
    plain: Shelves<Arc<[Message]>>,
    with_images: Shelves<Arc<[Message]>>,
}

/// Follows a request's events, and keeps its conversation if they end well.
pub struct Keeper {
    conversations: Arc<Conversations>,
    scope: CacheScope,
    id: String,
    log: Log,
}

impl Default for Conversations {
    fn default() -> Self {
        Self { plain: Shelves::new(MAX_BYTES), with_images: Shelves::new(MAX_BYTES) }
    }
}

impl Conversations {
    /// Puts the conversation that a request refers to among its messages.
    pub fn recall(&self, scope: CacheScope, request: &mut Request) -> Result<()> {
        let Some(id) = &request.memory.recall else { return Ok(()) };
        let earlier = self.plain.get(scope, id).or_else(|| self.with_images.get(scope, id)).ok_or_else(|| {
            Error::invalid(format!(
                "previous_response_id `{id}` was not found: it has expired, or was not stored. Send the whole conversation"
            ))
        })?;
        let at = request.memory.instructions.min(request.messages.len());
        request.messages.splice(at..at, earlier.iter().cloned());
        Ok(())
    }

    pub fn keeper(self: &Arc<Self>, scope: CacheScope, request: Request) -> Option<Keeper> {
        let id = request.memory.keep_as?;
        let messages = request.messages.into_iter().skip(request.memory.instructions).collect();
        Some(Keeper { conversations: Arc::clone(self), scope, id, log: Log { messages, ..Log::default() } })
    }

    fn keep(&self, scope: CacheScope, id: String, messages: Arc<[Message]>) {
        let has_images = messages.iter().flat_map(Message::parts).any(|part| matches!(part, Part::Image(_)));
        let bytes = messages.iter().map(Message::bytes).sum();
        let shelves = if has_images { &self.with_images } else { &self.plain };
        shelves.insert(scope, id, messages, bytes);
    }
}

impl Keeper {
    /// Call it before the client gets the event, so that the next request finds the conversation.
    pub fn record(&mut self, event: &Event) {
        self.log.record(event);
        if let Event::Finished { .. } = event {
            let Log { messages, turn } = std::mem::take(&mut self.log);
            let messages = messages.into_iter().chain([Message::Assistant(turn)]).collect();
            self.conversations.keep(self.scope, self.id.clone(), messages);
        }
    }
}

#[cfg(test)]
mod tests {
    use tallow_chat::{Content, Image};

    use super::*;

    #[test]
    fn conversations_with_images_push_out_only_each_other() {
        let (conversations, scope) = (Conversations::default(), CacheScope::for_account("a"));
        let image = Image { bytes: vec![0; MAX_BYTES / 3], digest: [0; 32], width: 1, height: 1 };
        let image = Content(vec![Part::Image(image.into())]);
        let contents = [("words", "Hi".into()), ("first", image.clone()), ("second", image.clone()), ("third", image)];
        for (id, content) in contents.clone() {
            conversations.keep(scope, id.into(), [Message::User(content)].into());
        }
        let is_kept = contents.map(|(id, _)| {
            let mut request = Request::default();
            request.memory.recall = Some(id.into());
            conversations.recall(scope, &mut request).is_ok()
        });
        assert_eq!(is_kept, [true, false, true, true]);
    }
}
