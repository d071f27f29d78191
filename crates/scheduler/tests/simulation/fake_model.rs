//! A model whose every entry is a hash of its account and prefix, and the requests that it answers.

use std::hash::{DefaultHasher, Hash, Hasher};

use tallow_scheduler::Limits;

/// So few that prefixes collide by chance, within accounts and across them.
pub const VOCABULARY: u64 = 3;
/// For a pending token. It is a real one too, so that a key made from it would be taken for another's.
pub const STAND_IN: u32 = 0;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What the model writes for the last token of `prefix`.
pub fn entry(account: u8, prefix: &[u32]) -> u64 {
    hash((account, prefix))
}

pub fn next_token(entries: &[u64]) -> u32 {
    (hash(entries) % VOCABULARY) as u32
}

pub struct Request {
    pub account: u8,
    pub prompt_len: usize,
    /// The prompt and what has been generated.
    pub tokens: Vec<u32>,
    /// What the step under way computes after those.
    pub draft: Vec<u32>,
    pub final_len: usize,
    pub stalled_until: usize,
    /// The prompt positions that were computed for this request.
    pub computed: Vec<bool>,
}

impl Request {
    pub fn new(account: u8, prompt: Vec<u32>, final_len: usize) -> Self {
        let (prompt_len, computed) = (prompt.len(), vec![false; prompt.len()]);
        Self { account, prompt_len, tokens: prompt, draft: Vec::new(), final_len, stalled_until: 0, computed }
    }

    pub fn solo_run(&self) -> Vec<u32> {
        let mut tokens = self.tokens[..self.prompt_len].to_vec();
        let mut entries: Vec<_> = (1..tokens.len()).map(|end| entry(self.account, &tokens[..end])).collect();
        while tokens.len() < self.final_len {
            entries.push(entry(self.account, &tokens));
            tokens.push(next_token(&entries));
        }
        tokens
    }
}

pub struct Memory {
    /// The account and the entry at each place in a page.
    pub pages: Vec<Option<(u8, u64)>>,
    pub window_pages: Vec<Option<u64>>,
    /// The entry of the last token that went into each.
    pub slots: Vec<Option<u64>>,
}

impl Memory {
    pub fn new(limits: Limits) -> Self {
        let window_pages = vec![None; limits.window_pages * limits.page_tokens];
        Self { pages: vec![None; limits.pool_tokens()], window_pages, slots: vec![None; limits.slots] }
    }
}
