//! A request's body, from its bytes to a [`Request`].

use serde::de::DeserializeOwned;
use tallow_chat::{Message, OutputFormat, Request, Result};

use crate::Format;
use crate::common::Common;
use crate::json::{Json, malformed};

pub struct Body<F> {
    common: Common,
    own: F,
    pub format: OutputFormat,
    /// Roughly the memory that it takes.
    pub bytes: usize,
}

impl<F: Format> Body<F> {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let json = Json::new(bytes)?;
        // Twice, since flattening one struct into the other would cost errors their paths.
        let (common, own): (Common, F) = (json.parse()?, json.parse()?);
        match own.missing_field() {
            Some(name) => Err(malformed(format_args!("missing field `{name}`"))),
            None => Ok(Self { common, format: own.output_format(), own, bytes: json.bytes() }),
        }
    }

    pub fn model(&self) -> Option<&str> {
        self.common.model.as_deref()
    }

    pub fn is_streamed(&self) -> bool {
        self.common.stream == Some(true)
    }

    /// `model` is the canonical id, for the reply.
    pub fn translate(self, model: &str) -> Result<(Request, F::Writer)> {
        let mut request = Request { format: self.format, ..self.common.into_request(F::LEAST_MAX_TOKENS)? };
        let writer = self.own.translate(&mut request, model)?;
        Message::join_turns(&mut request.messages);
        Ok((request, writer))
    }
}

/// Reads a body that holds no conversation.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Json::new(if bytes.is_empty() { b"{}" } else { bytes })?.parse()
}
