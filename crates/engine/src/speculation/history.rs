//! The text of each account's latest requests, which only that account's drafts can come from.

use std::collections::VecDeque;

use super::corpus::Corpus;
use crate::CacheScope;

const ACCOUNTS: usize = 64;
const ACCOUNT_TOKENS: usize = 1 << 15;
/// Stands between two requests, and is in no vocabulary.
const BREAK: u32 = u32::MAX;

/// The account that last finished a request comes first.
#[derive(Default)]
pub struct History(VecDeque<(CacheScope, Corpus)>);

impl History {
    pub fn add(&mut self, scope: CacheScope, text: &[u32]) {
        let own = self.0.iter().position(|(owner, _)| *owner == scope).and_then(|at| self.0.remove(at));
        let mut corpus = own.map(|(_, corpus)| corpus).unwrap_or_default();
        let text = latest(text, ACCOUNT_TOKENS / 2 - 1);
        if corpus.tokens.len() + text.len() >= ACCOUNT_TOKENS {
            corpus = Corpus::new(latest(&corpus.tokens, ACCOUNT_TOKENS / 2).to_vec());
        }
        corpus.tokens.extend(text.iter().chain([&BREAK]));
        self.0.truncate(ACCOUNTS - 1);
        self.0.push_front((scope, corpus));
    }

    pub fn of(&mut self, scope: CacheScope) -> Option<&Corpus> {
        let (_, corpus) = self.0.iter_mut().find(|(owner, _)| *owner == scope)?;
        corpus.index();
        Some(corpus)
    }
}

fn latest(text: &[u32], most: usize) -> &[u32] {
    &text[text.len().saturating_sub(most)..]
}
