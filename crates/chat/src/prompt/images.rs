//! Images in a prompt: parts of a message for the template, and then runs of stand-in tokens.

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::control::SEAM;
use crate::{Error, Image, Result, Vocabulary};

/// How a model's prompts hold images.
pub trait ImageFormat {
    /// What the template writes for an image.
    fn placeholder(&self) -> &str;

    /// The token that stands in for each of an image's rows.
    fn token(&self) -> u32;

    /// What replaces the placeholder: markup, each piece followed by a number of rows.
    fn layout(&self, image: &Image) -> Vec<(String, usize)>;
}

pub struct PlacedImage {
    pub image: Arc<Image>,
    /// The positions of its rows, in order.
    pub runs: Vec<Range<usize>>,
}

/// Turns each content that has images, which are [`SEAM`]s in it, into a list of parts. With `always`, the others too.
pub fn split_contents(messages: &mut [Value], always: bool) {
    for content in messages.iter_mut().map(|message| &mut message["content"]) {
        let Some(text) = content.as_str().filter(|text| always || text.contains(SEAM)) else { continue };
        let mut parts = Vec::new();
        for (index, piece) in text.split(SEAM).enumerate() {
            parts.extend((index > 0).then(|| json!({"type": "image"})));
            parts.extend((!piece.is_empty() || text.is_empty()).then(|| json!({"type": "text", "text": piece})));
        }
        *content = parts.into();
    }
}

/// Encodes a rendered prompt that has a placeholder for each of `images`. Clients' text is escaped, and spells none.
pub fn encode(
    rendered: &str,
    images: Vec<Arc<Image>>,
    format: &dyn ImageFormat,
    vocabulary: &Vocabulary,
) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
    if rendered.matches(format.placeholder()).count() != images.len() {
        return Err(Error::invalid("the model's chat template has no place for one of these images"));
    }
    let (mut texts, mut tokens, mut placed) = (rendered.split(format.placeholder()), Vec::new(), Vec::new());
    let mut pending = texts.next().unwrap_or_default().to_owned();
    for (image, after) in images.into_iter().zip(texts) {
        let mut runs = Vec::new();
        for (markup, rows) in format.layout(&image) {
            pending += &markup;
            if rows > 0 {
                tokens.extend(vocabulary.encode(&std::mem::take(&mut pending))?);
                runs.push(tokens.len()..tokens.len() + rows);
                tokens.resize(tokens.len() + rows, format.token());
            }
        }
        pending += after;
        placed.push(PlacedImage { image, runs });
    }
    tokens.extend(vocabulary.encode(&pending)?);
    Ok((tokens, placed))
}
