//! A model's tokens, as llguidance sees them.

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::{Error, Result};

type Tokenize = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

pub struct Vocabulary {
    trie: TokTrie,
    tokenize: Tokenize,
}

impl Vocabulary {
    pub fn new(tokens: &[Vec<u8>], end_tokens: &[u32], tokenize: Tokenize) -> Result<Self> {
        if end_tokens.is_empty() || end_tokens.iter().any(|&token| token as usize >= tokens.len()) {
            return Err(Error("a grammar needs end tokens that are in the vocabulary".into()));
        }
        // A token without bytes is not in the trie, so no grammar can match it.
        let text = (0..).zip(tokens).map(|(token, bytes)| {
            let is_control = bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) || end_tokens.contains(&token);
            if is_control { Vec::new() } else { bytes.clone() }
        });
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, end_tokens[0]), &text.collect::<Vec<_>>());
        Ok(Self { trie: trie.with_eos_tokens(end_tokens), tokenize })
    }

    pub fn is_text(&self, token: u32) -> bool {
        !self.trie.token(token).is_empty()
    }

    pub fn spells(&self, tokens: &[u32], bytes: &[u8]) -> bool {
        tokens.iter().all(|&token| self.is_text(token))
            && tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes)
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            // A tokenizer may add a space, normalize the text, or read a control token in it.
            let tokens = (self.tokenize)(text);
            if self.spells(&tokens, text.as_bytes()) { tokens } else { self.trie.greedy_tokenize(text.as_bytes()) }
        })
    }
}
