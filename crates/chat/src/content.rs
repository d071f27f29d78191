//! What a user or a tool can send beside text.

use std::sync::Arc;

/// A line break comes between two texts, and nothing around an image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content(pub Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Image(Arc<Image>),
    /// It must become one of the others before a prompt is made.
    Attachment(Attachment),
}

/// It is kept as it came, which takes far less room than its pixels.
#[derive(Debug, PartialEq)]
pub struct Image {
    pub bytes: Vec<u8>,
    pub digest: [u8; 32],
    /// When it is upright.
    pub width: usize,
    pub height: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    /// Where it is in the request, for errors.
    pub place: String,
    pub payload: Payload,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    Image(Vec<u8>),
    ImageUrl(String),
    File { name: Option<String>, charset: Option<String>, bytes: Vec<u8> },
}

impl<T: Into<String>> From<T> for Content {
    fn from(text: T) -> Self {
        Self(vec![Part::Text(text.into())])
    }
}

impl Content {
    pub fn is_blank(&self) -> bool {
        self.0.iter().all(|part| matches!(part, Part::Text(text) if text.trim().is_empty()))
    }
}

impl Part {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Attachment(Attachment { payload: Payload::ImageUrl(text), .. }) => text.len(),
            Self::Image(image) => image.bytes.len(),
            Self::Attachment(Attachment { payload: Payload::Image(bytes) | Payload::File { bytes, .. }, .. }) => {
                bytes.len()
            }
        }
    }
}
