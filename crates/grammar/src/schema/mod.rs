//! JSON schemas, lowered to context-free grammars.
//!
//! `canonical` rewrites every draft into one dialect. `cases` multiplies out a value's applicators into plain
//! conjunctions, and `lower` turns each into productions, a type at a time. What the grammar lets through wrongly,
//! `check` catches at the end.

mod array;
mod assertion;
mod canonical;
mod cases;
mod check;
mod document;
mod field;
mod format;
mod grammar;
mod lower;
mod multiples;
mod number;
mod object;
mod pattern;
mod references;
mod string;
mod syntax;
mod types;

use std::fmt;
use std::sync::{Arc, LazyLock};

use blake3::{Hash, Hasher};

use check::Check;
pub use field::{Field, Text};
pub(crate) use grammar::Symbol;
use grammar::{Grammar, RuleId};
use lower::{Lowered, Lowering};
use moka::sync::Cache;
use serde_json::{Value, json};
use types::Types;

use crate::stack::with_deep_stack;
use crate::{Error, Result, Scope};

const MAX_BYTES: usize = 1 << 20;
const CACHE_BYTES: u64 = 128 << 20;

static CACHE: LazyLock<Cache<Hash, Schema>> =
    LazyLock::new(|| Cache::builder().max_capacity(CACHE_BYTES).weigher(|_, schema: &Schema| schema.0.weight).build());

/// Cheap to clone, and to make again from the same JSON.
#[derive(Clone)]
pub struct Schema(Arc<Built>);

struct Built {
    key: Hash,
    /// Shared with the schemas of its fields.
    grammar: Arc<Grammar>,
    start: RuleId,
    /// No value has any other type.
    types: Types,
    check: Option<Check>,
    fields: Vec<Field>,
    other_fields: Option<Field>,
    fuel: usize,
    /// An estimate, in bytes.
    weight: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    Strict,
    /// There is no final check, a dangling `$ref` reads as any object, and the later of two clashing `allOf` members wins.
    Lenient,
    /// The same, with a final check.
    LenientAndChecked,
}

/// From a request's `strict`.
impl From<bool> for Reading {
    fn from(strict: bool) -> Self {
        if strict { Self::Strict } else { Self::Lenient }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Answer,
    Arguments,
}

impl Schema {
    /// An answer's schema.
    pub fn new(schema: &Value, reading: impl Into<Reading>, scope: Scope) -> Result<Self> {
        Self::cached(schema, reading.into(), Purpose::Answer, scope)
    }

    /// A tool's parameters, which are always an object. A tool with `null` or `{}` takes none.
    pub fn for_arguments(schema: &Value, reading: impl Into<Reading>, scope: Scope) -> Result<Self> {
        if schema.is_null() || *schema == json!({}) {
            return Self::cached(&json!({"properties": {}}), reading.into(), Purpose::Arguments, scope);
        }
        Self::cached(schema, reading.into(), Purpose::Arguments, scope)
    }

    /// Validates a finished answer against the schema as it was sent, if it is strict.
    pub fn check(&self, json: &str) -> Result<()> {
        self.0.check.as_ref().map_or(Ok(()), |check| with_deep_stack(|| check.run(json)))
    }

    /// A tool's arguments, in the schema's order. Of several shapes, every one's; required only if all require it.
    pub fn fields(&self) -> &[Field] {
        &self.0.fields
    }

    /// What a tool takes under keys that [`Self::fields`] does not list, if anything. It has no name.
    pub fn other_fields(&self) -> Option<&Field> {
        self.0.other_fields.as_ref()
    }

    /// The work that it took to build, in about microseconds.
    pub fn fuel(&self) -> usize {
        self.0.fuel
    }

    pub(crate) fn key(&self) -> &Hash {
        &self.0.key
    }

    pub(crate) fn grammar(&self) -> (&Grammar, RuleId) {
        (&self.0.grammar, self.0.start)
    }

    fn cached(schema: &Value, reading: Reading, purpose: Purpose, scope: Scope) -> Result<Self> {
        let text = serde_json::to_vec(schema).map_err(|error| Error::summary("invalid schema", error))?;
        if text.len() > MAX_BYTES {
            return Err(Error(format!("the schema is over {MAX_BYTES} bytes")));
        }
        let key = scope.hasher().update(&[reading as u8, purpose as u8]).update(&text).finalize();
        let build = || with_deep_stack(|| Self::build(schema, reading, purpose, key, text.len()));
        CACHE.try_get_with(key, build).map_err(Arc::unwrap_or_clone)
    }

    fn build(schema: &Value, reading: Reading, purpose: Purpose, key: Hash, bytes: usize) -> Result<Self> {
        let strict = reading == Reading::Strict;
        let mut document = canonical::rewrite(schema, strict)?;
        let Lowered { grammar, start, drafts, fuel, has_clash } = Lowering::run(&document, strict, purpose)?;
        if has_clash {
            document.keep_last_of_each_all_of();
        }
        let grammar = Arc::new(grammar);
        let part = |start: RuleId, types| Built {
            key: Hasher::new().update(key.as_bytes()).update(&start.to_le_bytes()).finalize(),
            grammar: grammar.clone(),
            start,
            types,
            check: None,
            fields: Vec::new(),
            other_fields: None,
            fuel: 0,
            weight: 0,
        };
        let json = |start, types| grammar.is_productive(start).then(|| Self(Arc::new(part(start, types))));
        let (fields, other_fields) = drafts.finish(json);
        let check = (reading != Reading::Lenient).then(|| Check::new(schema, &document)).transpose()?;
        // The validator compiles every pattern, even those that the grammar never meets.
        let fuel = fuel + bytes / 16 + check.as_ref().map_or(0, |_| document.automata / 2);
        Ok(Self(Arc::new(Built {
            check,
            fields,
            other_fields,
            fuel,
            weight: (4096 + 8 * bytes + 64 * fuel) as u32,
            ..part(start, Types::all())
        })))
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Schema({:.8})", self.0.key.to_hex())
    }
}

/// `place` is a JSON pointer into the schema as it was sent.
fn broken(place: &str, problem: impl ToString) -> Error {
    Error::summary(&format!("invalid schema at #{place}"), problem)
}

fn too_complex() -> Error {
    Error("the schema is too complex to enforce".into())
}

/// A key as a step of a JSON pointer.
fn step(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}
