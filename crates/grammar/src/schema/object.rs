//! Objects: the listed members in the schema's order, and then any others.

use std::collections::HashSet;

use serde_json::Value;

use super::array::MAX_COUNT;
use super::cases::Case;
use super::grammar::Symbol::{List, Mark, Rule};
use super::grammar::{Alternatives, RuleId, Symbol};
use super::lower::Lowering;
use super::string::Quoting;
use super::types::Types;
use crate::Result;
use crate::terminal::Terminal;

/// Counting members takes a rule for each member and count. Beyond this many, it is left to the final check.
const MAX_COUNTING_RULES: usize = 2048;

pub struct Member<'a> {
    pub name: &'a str,
    pub required: bool,
    pub schemas: Vec<&'a Value>,
}

impl<'a> Lowering<'a> {
    pub fn object(&mut self, case: &Case<'a>) -> Result<Alternatives> {
        let members = self.members(case)?;
        let other = self.other_member(case, &members)?;
        let (min, max) = case.counts("minProperties", "maxProperties");
        let max = max.filter(|&max| max < if other.is_some() { MAX_COUNT } else { members.len() });
        if min > max.unwrap_or(MAX_COUNT) {
            return Ok(Vec::new());
        }
        let counted = max.unwrap_or(min).min(members.len());
        let (min, max, counted) =
            if counted * members.len() > MAX_COUNTING_RULES { (0, None, 0) } else { (min, max, counted) };
        let has_room = |written| max.is_none_or(|max| written < max);

        // From the back: `rest[n]` is one or more members from some position on and the closing brace, after `n`
        // members. The count stops at `counted`, above which it changes nothing.
        let mut rest = Vec::new();
        for written in 0..=counted {
            let (min, max) = (min.saturating_sub(written).max(1), max.map(|max| max - written));
            let others = other.filter(|_| has_room(written)).map(|item| vec![List { item, min, max }, Mark('}')]);
            rest.push(self.add(others.into_iter().collect())?);
        }
        let mut may_close = true;
        for Member { name, required, schemas } in members.into_iter().rev() {
            let member = vec![Symbol::token(name), Mark(':'), Rule(self.value(schemas, Types::all())?)];
            for written in 0..=counted {
                let mut alternatives = Vec::new();
                if has_room(written) {
                    let mut after = vec![vec![Mark(','), Rule(rest[counted.min(written + 1)])]];
                    after.extend((may_close && written + 1 >= min).then(|| vec![Mark('}')]));
                    alternatives.push([member.clone(), vec![Rule(self.add(after)?)]].concat());
                }
                alternatives.extend((!required).then(|| vec![Rule(rest[written])]));
                rest[written] = self.add(alternatives)?;
            }
            may_close &= !required;
        }
        let empty = (may_close && min == 0).then(|| vec![Mark('{'), Mark('}')]);
        Ok([vec![Mark('{'), Rule(rest[0])]].into_iter().chain(empty).collect())
    }

    /// The keys that are listed or required.
    pub fn members(&mut self, case: &Case<'a>) -> Result<Vec<Member<'a>>> {
        let required = || {
            let listed = case.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str);
            listed.chain(case.required.iter().copied())
        };
        let listed = case.all("properties").filter_map(Value::as_object).flat_map(|map| map.keys().map(String::as_str));
        let (is_required, mut seen) = (required().collect::<HashSet<_>>(), HashSet::new());
        let mut members = Vec::new();
        for name in listed.chain(required()) {
            self.spend(case.parts.len() + case.forbidden.len())?;
            if !seen.insert(name) {
                continue;
            }
            let required = is_required.contains(name);
            // Members of an `allOf` that each shut out the other's keys clash.
            let overrides = required && !self.strict && case.has("allOf");
            let mut schemas = Vec::new();
            for &part in &case.parts {
                let before = schemas.len();
                schemas.extend(part["properties"].get(name));
                for (pattern, schema) in patterns(part) {
                    schemas.extend((self.matches(pattern, name)? == Some(true)).then_some(schema));
                }
                let additional = part.get("additionalProperties").filter(|_| schemas.len() == before);
                let gives_way = overrides && additional.is_some_and(|schema| *schema == false);
                schemas.extend(additional.filter(|_| !gives_way));
                self.has_clash |= gives_way;
            }
            let is_barred = case.forbidden.contains(&name) || !self.is_fit_name(case, name)?;
            schemas.extend(is_barred.then_some(&Value::Bool(false)));
            members.push(Member { name, required, schemas });
        }
        Ok(members)
    }

    /// `propertyNames` holds for the listed keys too. Unless strict, it gives way to them.
    fn is_fit_name(&mut self, case: &Case<'a>, name: &str) -> Result<bool> {
        if !self.strict || !case.has("propertyNames") {
            return Ok(true);
        }
        for way in self.cases(&Vec::from_iter(case.all("propertyNames")))? {
            let is_listed = self.listed(&way, Types::STRING)?.is_none_or(|names| names.iter().any(|&one| one == name));
            if is_listed && way.types(Types::STRING) == Types::STRING && self.string_fits(&way, name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The rule for a member that is not among `members`, if there can be one.
    pub fn other_member(&mut self, case: &Case<'a>, members: &[Member]) -> Result<Option<RuleId>> {
        let is_silent = !case.has("additionalProperties") && case.all("unevaluatedProperties").all(|s| *s == false);
        let wants_more = case.counts("minProperties", "maxProperties").0 > members.len();
        let is_closed = is_silent && case.has("properties") && !case.is_partial && !wants_more;
        let mut unlisted: Vec<_> = case.all("additionalProperties").collect();
        if unlisted.is_empty() {
            unlisted.extend(case.all("unevaluatedProperties"));
        }

        // A key that matches several patterns gets the first one's schema here, and the rest at the final check.
        let mut kinds = Vec::new();
        for (index, part) in case.parts.iter().enumerate() {
            let others =
                case.parts.iter().enumerate().filter(|&(i, other)| i != index && patterns(other).next().is_none());
            let others: Vec<_> = others.filter_map(|(_, other)| other.get("additionalProperties")).collect();
            self.spend(case.parts.len() / 16)?;
            kinds.extend(patterns(part).map(|(pattern, schema)| (Some(pattern), [&others[..], &[schema]].concat())));
        }
        kinds.extend((!is_closed).then_some((None, unlisted)));

        let names = members.iter().map(|member| member.name).chain(case.forbidden.iter().copied());
        let mut taken: Vec<_> = names.map(|name| Terminal::Literal(Value::from(name).to_string())).collect();
        let mut alternatives = Vec::new();
        for (pattern, schemas) in kinds {
            self.spend(taken.len())?;
            let matching = pattern.map(|pattern| self.keys_matching(pattern)).transpose()?.flatten();
            if !schemas.iter().any(|&schema| *schema == false)
                && let Some(key) = self.other_key(case, matching.clone(), &taken)?
            {
                alternatives.push(vec![key.into(), Mark(':'), Rule(self.value(schemas, Types::all())?)]);
            }
            taken.extend(matching);
        }
        (!alternatives.is_empty()).then(|| self.add(alternatives)).transpose()
    }

    /// None if there is no such key.
    fn other_key(
        &mut self,
        case: &Case<'a>,
        matching: Option<Terminal>,
        taken: &[Terminal],
    ) -> Result<Option<Terminal>> {
        let mut conditions: Vec<_> = matching.into_iter().collect();
        let mut is_plain = conditions.is_empty();
        if case.has("propertyNames") {
            let names: Vec<_> = case.all("propertyNames").collect();
            conditions.push(self.strings_of(&names, Quoting::Key)?);
            is_plain = false;
        }
        let any = Quoting::Key.any_string();
        let mut key = if conditions.is_empty() { any } else { Terminal::And(conditions) };
        if !taken.is_empty() {
            key = key.except(Terminal::Or(taken.to_vec()));
            is_plain &= taken.iter().all(|key| matches!(key, Terminal::Literal(_)));
        }
        Ok((is_plain || self.is_empty(&key)? == Some(false)).then_some(key))
    }
}

fn patterns(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    schema["patternProperties"].as_object().into_iter().flatten().map(|(pattern, schema)| (pattern.as_str(), schema))
}
