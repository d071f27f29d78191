//! A schema in canonical form: well-formed draft 2020-12, without annotations or ids.
//!
//! The root and every target of a `$ref` are numbered definitions, so a reference is always `#/$defs/N`.

use serde_json::{Map, Value, json};

use super::step;

pub const PREFIX: &str = "#/$defs/";

pub struct Document {
    pub definitions: Vec<Value>,
    /// Where each definition was in the schema as sent.
    pub places: Vec<String>,
    /// Whether a validator would misread the schema as sent: it has OpenAPI's `nullable`, or a repaired pattern.
    pub is_reinterpreted: bool,
    /// The size of its patterns' automata, in units of up to 50 bytes.
    pub automata: usize,
}

impl Document {
    pub fn root(&self) -> &Value {
        &self.definitions[0]
    }

    /// The definition that a subschema's `$ref` names.
    pub fn target(&self, schema: &Value) -> Option<&Value> {
        self.definitions.get(schema.get("$ref")?.as_str()?.strip_prefix(PREFIX)?.parse::<usize>().ok()?)
    }

    /// For a check that an answer can pass when members clash. The grammar still holds what it can of the others.
    pub fn keep_last_of_each_all_of(&mut self) {
        fn cut(value: &mut Value) {
            if let Some(Value::Array(members)) = value.get_mut("allOf") {
                members.drain(..members.len().saturating_sub(1));
            }
            match value {
                Value::Object(map) => map.values_mut().for_each(cut),
                Value::Array(items) => items.iter_mut().for_each(cut),
                _ => {}
            }
        }
        self.definitions.iter_mut().for_each(cut);
        self.is_reinterpreted = true;
    }

    pub fn to_schema(&self) -> Value {
        let definitions = self.definitions.iter().enumerate().map(|(i, schema)| (i.to_string(), schema.clone()));
        json!({"$ref": format!("{PREFIX}0"), "$defs": definitions.collect::<Map<_, _>>()})
    }

    /// Where one of this document's subschemas was. It searches, so it is for error messages only.
    pub fn place_of(&self, subschema: &Value) -> String {
        let mut definitions = self.definitions.iter().zip(&self.places);
        definitions.find_map(|(within, place)| Some(place.clone() + &path(within, subschema)?)).unwrap_or_default()
    }
}

fn path(from: &Value, to: &Value) -> Option<String> {
    match from {
        _ if std::ptr::eq(from, to) => Some(String::new()),
        Value::Object(map) => map.iter().find_map(|(key, child)| path(child, to).map(|p| format!("/{}{p}", step(key)))),
        Value::Array(items) => items.iter().enumerate().find_map(|(i, item)| Some(format!("/{i}{}", path(item, to)?))),
        _ => None,
    }
}
