//! The ranges and limits of a request's fields.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Error, Request, Result, Sampling};

const MAX_MESSAGES: usize = 32_768;
const MAX_TOOLS: usize = 1024;
const MAX_BIASES: usize = 16_384;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: i64 = 20;

impl Request {
    /// Checks what can be checked before a prompt is made.
    pub fn check(&self, vocab_size: usize) -> Result<()> {
        if self.messages.is_empty() {
            return Err(Error::invalid("No user message provided"));
        }
        if self.continues_turn && self.is_bound() {
            return Err(Error::invalid(
                "a last message from the assistant can't be continued under a schema or a forced tool",
            ));
        }
        let tools: HashSet<_> = self.all_tools().map(|tool| &tool.name).collect();
        at_most("messages", self.messages.len(), MAX_MESSAGES)?;
        at_most("tools", tools.len(), MAX_TOOLS)?;
        self.sampling.check(vocab_size)?;
        within("top_logprobs", self.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        at_most("stop strings", self.stop.len(), MAX_STOP_STRINGS)?;
        self.stop.iter().try_for_each(|stop| at_most("bytes in a stop string", stop.len(), MAX_STOP_BYTES))
    }
}

impl Sampling {
    pub fn check(&self, vocab_size: usize) -> Result<()> {
        within("temperature", self.temperature, 0.0..=2.0)?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("top_k", self.top_k, -1..=i64::from(i32::MAX))?;
        within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        at_most("entries in logit_bias", self.logit_bias.len(), MAX_BIASES)?;
        self.logit_bias.iter().try_for_each(|&(token, bias)| {
            within("a token id in logit_bias", Some(token as usize), 0..=vocab_size - 1)?;
            within("a value in logit_bias", Some(bias), -100.0..=100.0)
        })
    }
}

/// Refuses too many `things`.
pub fn at_most(things: &str, count: usize, limit: usize) -> Result<()> {
    if count <= limit {
        Ok(())
    } else {
        Err(Error::invalid(format!("there are {count} {things}, and the limit is {limit}")))
    }
}

fn within<T: PartialOrd + Display>(field: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => {
            Err(Error::invalid(format!("{field} must be between {} and {}, not {value}", range.start(), range.end())))
        }
        None => Ok(()),
    }
}
