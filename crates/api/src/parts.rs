//! The parts of a message's content, in whichever format they came.

use std::fmt::Arguments;

use data_url::{DataUrl, forgiving_base64};
use tallow_chat::{Attachment, Content, Error, Part, Payload, Result};

use crate::shapes::TextOrList;

pub enum Piece {
    Text(String),
    Attached(Payload),
    /// Why it can't be taken, as the rest of a sentence about it.
    Refused(&'static str),
}

impl Piece {
    pub const UNKNOWN: Self = Self::Refused("is of a type that is not supported: send text, an image or a file");
    pub const NOT_INLINE: Self =
        Self::Refused("has no data. Send it inline: this server keeps no files, and fetches only images");

    /// From a URL of any kind.
    pub fn image(url: String) -> Self {
        match DataUrl::process(&url).map(|data| data.decode_to_vec()) {
            Ok(Ok((bytes, _))) => Self::Attached(Payload::Image(bytes)),
            Ok(Err(_)) => NOT_BASE64,
            Err(_) => Self::Attached(Payload::ImageUrl(url)),
        }
    }

    pub fn base64_image(data: &str) -> Self {
        decode(data).map_or(NOT_BASE64, |(bytes, _)| Self::Attached(Payload::Image(bytes)))
    }

    pub fn file(name: Option<String>, data: Option<String>) -> Self {
        let Some(data) = data else { return Self::NOT_INLINE };
        decode(&data).map_or(NOT_BASE64, |(bytes, charset)| Self::Attached(Payload::File { name, charset, bytes }))
    }

    /// `place` is where it is in the request.
    pub fn at(self, place: Arguments) -> Result<Part> {
        match self {
            Self::Text(text) => Ok(Part::Text(text)),
            Self::Attached(payload) => Ok(Part::Attachment(Attachment { place: place.to_string(), payload })),
            Self::Refused(why) => Err(Error::invalid(format!("{place} {why}"))),
        }
    }
}

const NOT_BASE64: Piece = Piece::Refused("is not valid base64");

/// Takes bare base64, or a data URL, which may name a charset.
fn decode(data: &str) -> Option<(Vec<u8>, Option<String>)> {
    match DataUrl::process(data) {
        Ok(url) => {
            // A URL without a type is said to be ASCII, which its sender never meant.
            let charset = url.mime_type().get_parameter("charset").filter(|&charset| charset != "US-ASCII");
            Some((url.decode_to_vec().ok()?.0, charset.map(String::from)))
        }
        Err(_) => Some((forgiving_base64::decode_to_vec(data.as_bytes()).ok()?, None)),
    }
}

/// The same content, whether it came as a string or as parts.
pub fn content(content: Option<TextOrList<impl Into<Piece>>>, place: Arguments) -> Result<Content> {
    match content {
        None => Ok(Content::default()),
        Some(TextOrList::Text(text)) => Ok(text.into()),
        Some(TextOrList::List(parts)) => {
            let parts =
                parts.into_iter().enumerate().map(|(index, part)| part.into().at(format_args!("{place}[{index}]")));
            parts.collect::<Result<_>>().map(Content)
        }
    }
}

/// For the roles that can send nothing else.
pub fn only_text(Content(parts): Content) -> Result<String> {
    let text = |part| match part {
        Part::Attachment(Attachment { place, .. }) => {
            Err(Error::invalid(format!("{place} is not text: images and files go in users' messages and tool results")))
        }
        Part::Text(text) => Ok(text),
        Part::Image(_) => Err(Error::internal("an image was read too early")),
    };
    Ok(parts.into_iter().map(text).collect::<Result<Vec<_>>>()?.join("\n"))
}
