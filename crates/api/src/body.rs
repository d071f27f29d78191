//! Reads a request's JSON.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tallow_chat::{Error, ErrorKind, Message, OutputFormat, Request, Result};

use crate::Format;
use crate::common::Common;
use crate::shapes::Object;

const MAX_VALUES: usize = 500_000;
/// About what a value takes once it is parsed, though it may be written in two bytes.
const VALUE_BYTES: usize = 100;

pub struct Body<F> {
    common: Common,
    own: F,
    pub format: OutputFormat,
    /// Roughly the memory that it takes.
    pub bytes: usize,
}

impl<F: Format> Body<F> {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (bytes, values) = well_formed(bytes)?;
        // Twice, since flattening one struct into the other would cost errors their paths.
        let (common, own): (Common, F) = (typed(bytes)?, typed(bytes)?);
        Ok(Self { common, format: own.output_format(), own, bytes: bytes.len() + values * VALUE_BYTES })
    }

    pub fn model(&self) -> Option<&str> {
        self.common.model.as_deref()
    }

    pub fn is_streamed(&self) -> bool {
        self.common.stream == Some(true)
    }

    /// `model` is the canonical id, for the reply.
    pub fn translate(self, model: &str) -> Result<(Request, F::Writer)> {
        let mut request = Request { format: self.format, ..self.common.into_request()? };
        let writer = self.own.translate(&mut request, model)?;
        Message::join_turns(&mut request.messages);
        Ok((request, writer))
    }
}

/// Reads a body that holds no conversation.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    typed(well_formed(if bytes.is_empty() { b"{}" } else { bytes })?.0)
}

/// Broken JSON outranks a wrong type that comes before it. Also returns the number of values.
fn well_formed(bytes: &[u8]) -> Result<(&[u8], usize)> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let (mut json, mut values) = (serde_json::Deserializer::from_slice(bytes), 0);
    let checked = Counter(&mut values).deserialize(&mut json).and_then(|()| json.end());
    checked.map_err(|error| Error::invalid(format!("Failed to parse the request body as JSON: {error}")))?;
    if values > MAX_VALUES {
        return Err(Error::invalid(format!("the body has {values} JSON values, and the limit is {MAX_VALUES}")));
    }
    Ok((bytes, values))
}

fn typed<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let outcome = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes));
    outcome.map(|Object(fields)| fields).map_err(|error| {
        Error::new(ErrorKind::Malformed, format!("Failed to deserialize the JSON body into the target type: {error}"))
    })
}

/// Counts a document's values, and keeps none.
struct Counter<'a>(&'a mut usize);

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        *self.0 += 1;
        deserializer.deserialize_any(self)
    }
}

macro_rules! ignore {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $scalar)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    ignore!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Counter(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key::<IgnoredAny>()?.is_some() {
            fields.next_value_seed(Counter(self.0))?;
        }
        Ok(())
    }
}
