//! Tells a template how hard to think, in words that it takes.

use serde_json::{Map, Value};

use crate::Effort;

const LEVELS: [&str; 5] = ["none", "low", "medium", "high", "max"];

/// The values of `reasoning_effort` at which a template raises no error.
pub struct Levels(Vec<&'static str>);

impl Levels {
    pub fn probe(renders: impl Fn(Map<String, Value>) -> bool) -> Self {
        let takes = |name: &str| renders(Map::from_iter([level(name)]));
        // A template that takes any word may just print it, and few models were trained on `none`.
        let is_choosy = !takes("probe_level");
        Self(LEVELS.into_iter().filter(|&name| takes(name) && (is_choosy || name != "none")).collect())
    }

    /// Under each name that templates read it by.
    pub fn variables(&self, effort: Effort) -> impl Iterator<Item = (String, Value)> {
        let switches = ["enable_thinking", "thinking"].map(|name| (name.to_owned(), (effort != Effort::None).into()));
        let known = self.0.iter().find(|name| Effort::named(name) == Some(effort));
        switches.into_iter().chain(known.map(|name| level(name)))
    }
}

fn level(name: &str) -> (String, Value) {
    ("reasoning_effort".into(), name.into())
}
