//! Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf` and `if`: a value fits its schemas only if it fits one case.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::lower::Lowering;
use super::types::Types;
use crate::Result;

/// A key's dependents double the cases, which is worth it only while there are few.
const MAX_CASES_WITH_DEPENDENTS: usize = 8;

/// Subschemas that all hold, each read without its applicators.
#[derive(Clone, Default)]
pub struct Case<'a> {
    pub parts: Vec<&'a Value>,
    /// Keys that another key brings with it.
    pub required: Vec<&'a str>,
    /// Keys that would make a `not`, or a second branch of a `oneOf`, match.
    pub forbidden: Vec<&'a str>,
    /// A choice was left out, and with it the properties that it lists.
    pub is_partial: bool,
    /// The `type` of a part that gave way, which still holds if no other part has one.
    fallback_type: Option<&'a Value>,
}

impl<'a> Case<'a> {
    /// Every part's value for a keyword.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    pub fn has(&self, keyword: &'static str) -> bool {
        self.all(keyword).next().is_some()
    }

    /// The tightest of a pair of counting keywords.
    pub fn counts(&self, min: &'static str, max: &'static str) -> (usize, Option<usize>) {
        let counts = |keyword| self.all(keyword).filter_map(Value::as_f64).map(|count| count as usize);
        (counts(min).max().unwrap_or(0), counts(max).min())
    }

    /// Those of `wanted` that a value may have.
    pub fn types(&self, wanted: Types) -> Types {
        let excluded = self.all("not").filter_map(|not| Types::named(sole(not, "type")?));
        let fallback = self.fallback_type.filter(|_| !["type", "enum", "const"].into_iter().any(|k| self.has(k)));
        let allowed = self.all("type").chain(fallback).filter_map(Types::named).fold(wanted, |all, types| all & types);
        excluded.fold(allowed, |allowed, types| allowed - types)
    }

    /// Without a `type`, a schema that describes an object or an array is taken to mean one.
    pub fn implied_types(&self) -> Types {
        let implied = |keywords: &[&'static str], types| {
            if keywords.iter().any(|&k| self.has(k)) { types } else { Types::empty() }
        };
        let implied = implied(&["properties", "patternProperties", "required"], Types::OBJECT)
            | implied(&["items", "prefixItems"], Types::ARRAY);
        if implied == Types::empty() || self.has("type") { Types::all() } else { implied }
    }

    /// The values that every `enum` and `const` lists, if there is one.
    pub fn listed(&self) -> Option<Vec<&'a Value>> {
        let enums = self.all("enum").filter_map(Value::as_array).map(Vec::as_slice);
        let mut lists = enums.chain(self.all("const").map(std::slice::from_ref));
        let mut values: Vec<_> = lists.next()?.iter().collect();
        for list in lists {
            let list: HashSet<_> = list.iter().collect();
            values.retain(|value| list.contains(value));
        }
        Some(values)
    }

    /// Drops the earliest part, unless it is the only one.
    pub fn give_way(&mut self) {
        if self.parts.len() > 1 {
            self.fallback_type = self.parts.remove(0).get("type").or(self.fallback_type);
        }
    }

    fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.parts.extend(&other.parts);
        both.required.extend(&other.required);
        both.forbidden.extend(&other.forbidden);
        both.is_partial |= other.is_partial;
        both
    }
}

impl<'a> Lowering<'a> {
    pub fn cases(&mut self, schemas: &[&'a Value]) -> Result<Vec<Case<'a>>> {
        self.all_of(schemas.iter().copied(), &mut HashSet::new())
    }

    /// `within` has the subschemas that are being expanded.
    fn all_of(
        &mut self,
        schemas: impl IntoIterator<Item = &'a Value>,
        within: &mut HashSet<*const Value>,
    ) -> Result<Vec<Case<'a>>> {
        schemas.into_iter().try_fold(vec![Case::default()], |cases, schema| {
            let more = self.expand(schema, within)?;
            self.product(cases, &more)
        })
    }

    fn expand(&mut self, schema: &'a Value, within: &mut HashSet<*const Value>) -> Result<Vec<Case<'a>>> {
        self.spend(1)?;
        if *schema == false || schema["not"] == true || schema["not"].as_object().is_some_and(Map::is_empty) {
            return Ok(Vec::new());
        }
        // A schema that is its own condition describes no value.
        if !within.insert(schema) {
            return Ok(Vec::new());
        }
        let forbidden = required_key(&schema["not"]).into_iter().collect();
        let own = Case { parts: vec![schema], forbidden, ..Case::default() };
        let mut own = sole(schema, "$ref").is_none().then_some(own);
        let mut cases = vec![Case::default()];
        // In the order written, which is the order of an object's keys.
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let list = value.as_array().map_or(&[][..], Vec::as_slice);
            let more = match keyword.as_str() {
                "properties" => own.take().into_iter().collect(),
                "$ref" => self.all_of(self.document.target(schema), within)?,
                "allOf" => self.all_of(list, within)?,
                "anyOf" | "oneOf" => self.branches(list, keyword == "oneOf", within)?,
                // Wider than the truth, since `else` is not kept from the values that match `if`.
                "if" => {
                    let mut both = self.all_of([value].into_iter().chain(schema.get("then")), within)?;
                    both.extend(self.all_of(schema.get("else"), within)?);
                    both
                }
                _ => continue,
            };
            cases = self.product(cases, &more)?;
        }
        within.remove(&(schema as *const _));
        if let Some(own) = own {
            cases = self.product(cases, &[own])?;
        }
        self.with_dependents(schema, cases)
    }

    /// Either a key is absent, or its dependents are there.
    fn with_dependents(&mut self, schema: &'a Value, mut cases: Vec<Case<'a>>) -> Result<Vec<Case<'a>>> {
        for (key, dependents) in schema["dependentRequired"].as_object().into_iter().flatten() {
            if 2 * cases.len() > MAX_CASES_WITH_DEPENDENTS.min(self.max_cases) {
                break;
            }
            let dependents = dependents.as_array().into_iter().flatten().filter_map(Value::as_str);
            let present = Case { required: dependents.chain([key.as_str()]).collect(), ..Case::default() };
            cases = self.product(cases, &[Case { forbidden: vec![key], ..Case::default() }, present])?;
        }
        Ok(cases)
    }

    fn branches(
        &mut self,
        branches: &'a [Value],
        exclusive: bool,
        within: &mut HashSet<*const Value>,
    ) -> Result<Vec<Case<'a>>> {
        let keys: Vec<_> = branches.iter().filter(|_| exclusive).filter_map(required_key).collect();
        let mut cases = Vec::new();
        for branch in branches {
            let forbidden = keys.iter().copied().filter(|&key| Some(key) != required_key(branch)).collect();
            self.spend(keys.len() / 16)?;
            let more = self.expand(branch, within)?;
            cases.extend(self.product(more, &[Case { forbidden, ..Case::default() }])?);
        }
        Ok(cases)
    }

    fn product(&mut self, mut left: Vec<Case<'a>>, right: &[Case<'a>]) -> Result<Vec<Case<'a>>> {
        if left.len().min(right.len()) > 1 && left.len() * right.len() > self.max_cases {
            left.iter_mut().for_each(|case| case.is_partial = true);
            return Ok(left);
        }
        let mut product = Vec::new();
        for both in left.iter().flat_map(|left| right.iter().map(|right| left.and(right))) {
            self.spend((both.parts.len() + both.required.len() + both.forbidden.len()) / 16)?;
            product.push(both);
        }
        Ok(product)
    }
}

/// A keyword's value, if the schema has no other.
pub fn sole<'a>(schema: &'a Value, keyword: &str) -> Option<&'a Value> {
    schema.as_object().filter(|keywords| keywords.len() == 1)?.get(keyword)
}

/// The key of a schema that only says to have it.
fn required_key(schema: &Value) -> Option<&str> {
    match sole(schema, "required")?.as_array()?.as_slice() {
        [key] => key.as_str(),
        _ => None,
    }
}
