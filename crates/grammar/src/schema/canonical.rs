//! Rewrites a schema of any draft as a [`Document`], and refuses one that is malformed.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::document::{Document, PREFIX};
use super::references::References;
use super::{assertion, broken, step, syntax, too_complex};
use crate::{Error, Result};

const MAX_DEFINITIONS: usize = 2048;
/// Roughly in bytes. Definitions that lie within each other count more than once, and patterns by their automata.
const MAX_SIZE: usize = 4 << 20;

pub fn rewrite(schema: &Value, strict: bool) -> Result<Document> {
    let mut rewriter = Rewriter {
        references: References::new(schema)?,
        strict,
        targets: vec![(schema, String::new())],
        numbers: HashMap::from([(String::new(), 0)]),
        patterns: HashMap::new(),
        size: 0,
        automata: 0,
        is_reinterpreted: false,
    };
    let mut definitions = Vec::new();
    while let Some((target, place)) = rewriter.targets.get(definitions.len()).cloned() {
        definitions.push(rewriter.schema(target, &place)?);
    }
    let places = rewriter.targets.into_iter().map(|(_, place)| place).collect();
    Ok(Document { definitions, places, is_reinterpreted: rewriter.is_reinterpreted, automata: rewriter.automata })
}

struct Rewriter<'a> {
    references: References<'a>,
    strict: bool,
    targets: Vec<(&'a Value, String)>,
    numbers: HashMap<String, usize>,
    patterns: HashMap<String, String>,
    size: usize,
    automata: usize,
    is_reinterpreted: bool,
}

impl Rewriter<'_> {
    fn schema(&mut self, schema: &Value, place: &str) -> Result<Value> {
        self.grow(16 + place.len() / 4)?;
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(keywords) => keywords,
            _ => return Err(broken(place, "a schema must be an object or a boolean")),
        };
        let mut rewritten = Map::new();
        for (keyword, _) in keywords.iter().filter(|(keyword, value)| !value.is_null() || *keyword == "const") {
            self.keyword(schema, keyword, place, &mut rewritten)?;
        }
        // Draft 3 marks the property itself.
        let properties = schema["properties"].as_object().into_iter().flatten();
        for (name, _) in properties.filter(|(_, property)| property["required"] == true) {
            if let Value::Array(required) = rewritten.entry("required").or_insert(json!([])) {
                required.push(name.as_str().into());
            }
        }
        if schema["nullable"] == true {
            self.is_reinterpreted = true;
            return Ok(json!({"anyOf": [rewritten, {"type": "null"}]}));
        }
        Ok(rewritten.into())
    }

    /// Adds what a keyword of `schema` becomes to `into`.
    fn keyword(&mut self, schema: &Value, keyword: &str, place: &str, into: &mut Map<String, Value>) -> Result<()> {
        let (value, place) = (&schema[keyword], &format!("{place}/{keyword}"));
        let (keyword, value) = match keyword {
            "$ref" => return self.reference(value, place, into),
            "dependencies" | "dependentRequired" => return self.dependencies(value, place, into),
            "allOf" | "prefixItems" | "items" if *value == json!([]) => return Ok(()),
            "items" if value.is_array() => ("prefixItems", self.list(value, place)?),
            "additionalItems" if schema["items"].is_array() => ("items", self.schema(value, place)?),
            "items" | "contains" | "additionalProperties" | "propertyNames" => (keyword, self.schema(value, place)?),
            "not" | "if" | "then" | "else" => (keyword, self.schema(value, place)?),
            "unevaluatedItems" | "unevaluatedProperties" => (keyword, self.schema(value, place)?),
            "allOf" | "anyOf" | "oneOf" | "prefixItems" => (keyword, self.list(value, place)?),
            "properties" | "dependentSchemas" => (keyword, self.map(value, place)?.into()),
            "patternProperties" => {
                let schemas = self.map(value, place)?.into_iter();
                (keyword, schemas.map(|(key, schema)| Ok((self.pattern(&key, place)?, schema))).collect::<Result<_>>()?)
            }
            "pattern" => {
                let pattern = value.as_str().ok_or_else(|| broken(place, "it must be a string"))?;
                (keyword, self.pattern(pattern, place)?.into())
            }
            _ => match assertion::rewrite(schema, keyword).map_err(|problem| broken(place, problem))? {
                Some(rewritten) => {
                    self.grow(value.to_string().len())?;
                    rewritten
                }
                None => return Ok(()),
            },
        };
        into.insert(keyword.into(), value);
        Ok(())
    }

    fn dependencies(&mut self, value: &Value, place: &str, into: &mut Map<String, Value>) -> Result<()> {
        for (name, dependent) in value.as_object().into_iter().flatten() {
            let (keyword, dependent) = if assertion::is_names(dependent) {
                self.grow(name.len() + dependent.to_string().len())?;
                ("dependentRequired", dependent.clone())
            } else {
                ("dependentSchemas", self.schema(dependent, &format!("{place}/{}", step(name)))?)
            };
            into.entry(keyword).or_insert(json!({}))[name] = dependent;
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: &str, place: &str) -> Result<String> {
        if !self.patterns.contains_key(pattern) {
            let (readable, size) = syntax::read(pattern).map_err(|problem| broken(place, problem))?;
            self.is_reinterpreted |= readable != pattern;
            self.patterns.insert(pattern.into(), readable.into());
            self.automata += size;
            self.grow(size)?;
        }
        self.grow(pattern.len())?;
        Ok(self.patterns[pattern].clone())
    }

    fn grow(&mut self, size: usize) -> Result<()> {
        self.size += size;
        if self.size > MAX_SIZE { Err(too_complex()) } else { Ok(()) }
    }

    fn reference(&mut self, value: &Value, place: &str, into: &mut Map<String, Value>) -> Result<()> {
        let reference = value.as_str().ok_or_else(|| broken(place, "it must be a string"))?;
        let Some((target, target_place)) = self.references.resolve(reference, place) else {
            // The final check knows the meta-schemas by heart.
            if self.strict && !reference.contains("://json-schema.org/draft") {
                return Err(broken(place, format!("{value} is not in the schema, and nothing is fetched")));
            }
            into.entry("type").or_insert("object".into());
            return Ok(());
        };
        let number = *self.numbers.entry(target_place.clone()).or_insert(self.targets.len());
        if number == self.targets.len() {
            self.targets.push((target, target_place));
        }
        if number >= MAX_DEFINITIONS {
            return Err(Error(format!("the schema refers to over {MAX_DEFINITIONS} definitions")));
        }
        into.insert("$ref".into(), format!("{PREFIX}{number}").into());
        Ok(())
    }

    fn list(&mut self, value: &Value, place: &str) -> Result<Value> {
        let items = value.as_array().ok_or_else(|| broken(place, "it must be a list of schemas"))?;
        items.iter().enumerate().map(|(i, item)| self.schema(item, &format!("{place}/{i}"))).collect()
    }

    fn map(&mut self, value: &Value, place: &str) -> Result<Map<String, Value>> {
        let map = value.as_object().ok_or_else(|| broken(place, "it must be an object of schemas"))?;
        map.iter().map(|(key, item)| Ok((key.clone(), self.schema(item, &format!("{place}/{}", step(key)))?))).collect()
    }
}
