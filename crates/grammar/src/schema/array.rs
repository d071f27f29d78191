//! Arrays: a prefix of items that each have their own schema, and then a list.

use serde_json::Value;

use super::cases::Case;
use super::grammar::Alternatives;
use super::grammar::Symbol::{List, Mark, Rule};
use super::lower::Lowering;
use super::types::Types;
use crate::Result;

/// No answer is long enough to reach a higher count.
pub const MAX_COUNT: usize = 1 << 24;

impl<'a> Lowering<'a> {
    pub fn array(&mut self, case: &Case<'a>) -> Result<Alternatives> {
        let (min, max) = case.counts("minItems", "maxItems");
        let min = if case.has("contains") { min.max(case.counts("minContains", "maxContains").0) } else { min };
        let max = max.filter(|&max| max < MAX_COUNT);
        if min > max.unwrap_or(MAX_COUNT) {
            return Ok(Vec::new());
        }
        let prefix = case.all("prefixItems").filter_map(Value::as_array).map(Vec::len).max().unwrap_or(0);
        let prefix = prefix.min(max.unwrap_or(prefix));

        // From the back: `rest` is the items from some position on, and the closing bracket.
        let mut rest = Vec::new();
        if max.is_none_or(|max| max > prefix) {
            let item = self.value(item_schemas(case, usize::MAX), Types::all())?;
            let (min, max) = (min.saturating_sub(prefix).max(1), max.map(|max| max - prefix));
            rest.push(vec![List { item, min, max }, Mark(']')]);
        }
        for position in (0..prefix).rev() {
            let item = Rule(self.value(item_schemas(case, position), Types::all())?);
            rest = vec![vec![item.clone(), Mark(','), Rule(self.add(rest)?)]];
            rest.extend((position + 1 >= min).then(|| vec![item, Mark(']')]));
        }
        let empty = (min == 0).then(|| vec![Mark('['), Mark(']')]);
        Ok([vec![Mark('['), Rule(self.add(rest)?)]].into_iter().chain(empty).collect())
    }
}

fn item_schemas<'a>(case: &Case<'a>, position: usize) -> Vec<&'a Value> {
    let own = case.parts.iter().filter_map(|part| part["prefixItems"].get(position).or(part.get("items")));
    let own: Vec<_> = own.collect();
    if own.is_empty() && !case.has("contains") { case.all("unevaluatedItems").collect() } else { own }
}
