//! Steers one turn: it closes the reasoning at its budget, holds calls and JSON to their grammar, or forbids calls.

use std::sync::Arc;

use tallow_grammar::Matcher;
use tallow_sampler::{Constraint, Guidance, Mask};

use crate::Vocabulary;
use crate::answer::{Channels, Place, Utf8Stream};
use crate::dialect::{Dialect, pattern};

/// How long a cut waits for a character to be finished.
const MAX_CHARACTER_TOKENS: usize = 3;

/// What all of a model's guides share.
pub struct Signposts {
    cut: Vec<u32>,
    /// A turn that ended while reasoning would have no answer.
    all_but_end: Mask,
    /// `None` if the dialect has no such token.
    pub all_but_call: Option<Mask>,
    /// For each start of a marker that opens calls, the tokens that don't finish it and run on out of the grammar.
    within_opener: Vec<(&'static [u8], Mask)>,
}

impl Signposts {
    pub fn new(vocabulary: &Vocabulary, dialect: &'static Dialect) -> Self {
        let (size, head) = (vocabulary.size(), dialect.first_head());
        let masks = |(marker, sequel): (&'static str, &str)| -> Vec<_> {
            let (marker, grammar) = (marker.as_bytes(), [marker, sequel].concat().into_bytes());
            let mask_after = |len| {
                let strays = |bytes: &[u8]| bytes.starts_with(&marker[len..]) && !grammar[len..].starts_with(bytes);
                let banned: Vec<_> = (0..size as u32).filter(|&token| strays(vocabulary.spelling(token))).collect();
                (!banned.is_empty()).then(|| (&marker[..len], Mask::all_but(banned, size)))
            };
            (1..marker.len()).rev().filter_map(mask_after).collect()
        };
        let opener = (dialect.open, &pattern::fixed_start(&head)[dialect.open.len()..]);
        let bare = dialect.bare_head().and_then(|(head, sequel)| Some((head.rsplit_once("{name}")?.1, sequel)));
        Self {
            cut: vocabulary.encode_markup(dialect.thinking.cut),
            all_but_end: Mask::all_but(vocabulary.end_tokens.iter().copied(), size),
            all_but_call: dialect.call_token(&vocabulary.control).map(|token| Mask::all_but([token], size)),
            within_opener: [opener].into_iter().chain(bare).flat_map(masks).collect(),
        }
    }
}

pub struct Guide {
    pub vocabulary: Arc<Vocabulary>,
    pub signposts: Arc<Signposts>,
    pub characters: Utf8Stream,
    pub channels: Channels,
    /// Tokens that reasoning may take, its markers included.
    pub budget: usize,
    pub spent: usize,
    pub grammar: Option<Matcher>,
    /// Whether the grammar holds yet.
    pub is_bound: bool,
    /// What may be written outside reasoning, where there is no grammar.
    pub free_text: Option<Mask>,
}

impl Guide {
    fn take(&mut self, token: u32) -> Result<(), tallow_grammar::Error> {
        if let Some(grammar) = self.grammar.as_mut().filter(|_| self.is_bound) {
            return grammar.accept(token);
        }
        let parts = self.channels.push(&self.characters.push(self.vocabulary.text_bytes(token, false)));
        self.spent += usize::from(self.channels.place() == Place::Reasoning);
        if let (Some((Place::Calls, opening)), Some(grammar)) = (parts.last(), &mut self.grammar) {
            self.is_bound = true;
            grammar.accept_bytes(&[opening.as_bytes(), self.characters.unfinished()].concat())?;
        }
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        let grace = if self.characters.unfinished().is_empty() { 0 } else { MAX_CHARACTER_TOKENS };
        let is_out_of_time = self.spent + self.signposts.cut.len() >= self.budget.saturating_add(grace);
        match &mut self.grammar {
            Some(grammar) if self.is_bound => grammar.forced(),
            _ if self.channels.place() == Place::Reasoning && is_out_of_time => self.signposts.cut.clone(),
            _ => Vec::new(),
        }
    }

    fn mask(&mut self) -> Result<Option<Mask>, tallow_grammar::Error> {
        Ok(match &mut self.grammar {
            Some(grammar) if self.is_bound => Some(Mask(grammar.mask()?.into())),
            _ if self.channels.place() == Place::Reasoning => Some(self.signposts.all_but_end.clone()),
            Some(_) => {
                let held = [self.channels.unread().as_bytes(), self.characters.unfinished()].concat();
                self.signposts
                    .within_opener
                    .iter()
                    .find(|(start, _)| held.ends_with(start))
                    .map(|(_, mask)| mask.clone())
            }
            None => self.free_text.clone(),
        })
    }

    fn guidance(&mut self, sampled: Option<u32>) -> Result<Guidance, tallow_grammar::Error> {
        sampled.into_iter().try_for_each(|token| self.take(token))?;
        let forced = self.forced();
        if forced.last().is_some_and(|token| self.vocabulary.end_tokens.contains(token)) {
            return Ok(Guidance { forced, mask: None });
        }
        forced.iter().try_for_each(|&token| self.take(token))?;
        Ok(Guidance { forced, mask: self.mask()? })
    }
}

impl Constraint for Guide {
    fn advance(&mut self, sampled: Option<u32>) -> Result<Guidance, String> {
        self.guidance(sampled).map_err(|error| format!("the grammar could not go on: {error}"))
    }

    fn is_quick(&self) -> bool {
        self.grammar.is_none()
    }

    fn is_done(&self) -> bool {
        self.grammar.is_none() && self.channels.is_past_reasoning()
    }
}
