//! Reads a body's JSON, within limits that are checked before any of it is kept.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::Deserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tallow_chat::{Error, ErrorKind, Result, at_most};

use crate::shapes::Object;

const MAX_VALUES: usize = 500_000;
const MAX_DEPTH: usize = 120;
/// About what a value takes once it is parsed, though it may be written in two bytes.
const VALUE_BYTES: usize = 100;

/// Text that is known to be JSON: broken JSON outranks a wrong type that comes before it.
pub struct Json<'a> {
    text: Cow<'a, [u8]>,
    values: usize,
}

impl<'a> Json<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let text = mend_surrogates(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
        let (mut json, mut values) = (serde_json::Deserializer::from_slice(&text), 0);
        let checked = Counter { values: &mut values, depth: 0 }.deserialize(&mut json).and_then(|()| json.end());
        checked.map_err(|error| Error::invalid(format!("Failed to parse the request body as JSON: {error}")))?;
        at_most("JSON values in the body", values, MAX_VALUES).map(|()| Self { text, values })
    }

    /// Roughly the memory that it takes once it is parsed.
    pub fn bytes(&self) -> usize {
        self.text.len() + self.values * VALUE_BYTES
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let outcome = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&self.text));
        outcome.map(|Object(fields)| fields).map_err(malformed)
    }
}

pub fn malformed(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Malformed, format!("Failed to deserialize the JSON body into the target type: {why}"))
}

/// JavaScript writes half of an emoji when a string is cut in its middle. Refusing that would end a conversation for
/// good, as it comes again with every turn, so it becomes U+FFFD.
fn mend_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    // Backslashes that are escaped and whole pairs are matched only so that they are passed over.
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?-u)(\\\\)+|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:d[89a-f][0-9a-f]{2})";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let mut mended = Cow::Borrowed(json);
    for lone in ESCAPES.find_iter(json).filter(|found| matches!(found.as_bytes(), [_, b'u', _, _, _, _])) {
        mended.to_mut()[lone.range()].copy_from_slice(br"\ufffd");
    }
    mended
}

/// Counts a document's values, and keeps none.
struct Counter<'a> {
    values: &'a mut usize,
    depth: usize,
}

impl Counter<'_> {
    fn inner(&mut self) -> Counter<'_> {
        Counter { values: self.values, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format_args!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        *self.values += 1;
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

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key::<IgnoredAny>()?.is_some() {
            fields.next_value_seed(self.inner())?;
        }
        Ok(())
    }
}
