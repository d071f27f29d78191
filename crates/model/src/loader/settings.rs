//! A checkpoint's `config.json`, which a family first brings to one spelling and then reads in parts.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::checkpoint::read_json;
use crate::{Error, Result};

pub struct Settings {
    path: PathBuf,
    values: Value,
    nulls: Vec<String>,
}

impl Settings {
    /// A multimodal model's `text_config` is lifted to the top. A null counts as absent.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let mut values: Map<String, Value> = read_json(&path)?;
        let inner = values.get("text_config").and_then(Value::as_object).into_iter().flatten();
        let nulls = inner.chain(&values).filter(|(_, value)| value.is_null()).map(|(key, _)| key.clone()).collect();
        if let Some(Value::Object(mut text)) = values.remove("text_config") {
            let is_decided_outside = |key: &str| match values.get(key) {
                Some(Value::Object(_)) => key == "quantization_config",
                outer => key == "model_type" || outer == Some(&Value::Bool(true)),
            };
            text.retain(|key, value| !value.is_null() && !is_decided_outside(key));
            values.extend(text);
        }
        values.retain(|_, value| !value.is_null());
        Ok(Self { path, values: values.into(), nulls })
    }

    /// The value at a path such as `rope_parameters/main`.
    pub fn get(&self, path: &str) -> Option<&Value> {
        self.values.pointer(&format!("/{path}")).filter(|value| !value.is_null())
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.values).map_err(|error| self.error(error))
    }

    /// Parses the first of `paths` that is there.
    pub fn parse_first<T: DeserializeOwned>(&self, paths: &[&str]) -> Result<Option<T>> {
        let Some((path, value)) = paths.iter().find_map(|path| Some((path, self.get(path)?))) else { return Ok(None) };
        serde_path_to_error::deserialize(value).map(Some).map_err(|error| self.error(format!("{path}: {error}")))
    }

    /// Copies each setting that is there to its other name, in order.
    pub fn alias(&mut self, names: &[(&str, &str)]) {
        for &(path, key) in names {
            if let Some(value) = self.get(path).cloned() {
                self.values[key] = value;
            }
        }
    }

    /// Fills in the settings that are absent.
    pub fn assume(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if self.get(key).is_none() {
                self.values[key] = value.clone();
            }
        }
    }

    /// For a setting whose null means "none", and not "the default".
    pub fn assume_unless_null(&mut self, key: &str, default: impl Into<Value>) {
        if self.get(key).is_none() && !self.nulls.iter().any(|null| null == key) {
            self.values[key] = default.into();
        }
    }

    /// Refuses settings that are there with any other value than these.
    pub fn insist(&self, supported: Value) -> Result<()> {
        for (key, value) in supported.as_object().into_iter().flatten() {
            if let Some(other) = self.get(key).filter(|&other| other != value) {
                return Err(Error::unsupported(format!("`{key}` = {other}"), format!("only {value}")));
            }
        }
        Ok(())
    }

    /// A layer's entry in the list `key`, if there is such a list.
    pub fn of_layer<T: DeserializeOwned>(&self, key: &str, layer: usize) -> Result<Option<T>> {
        match (self.get(key), self.parse_first(&[&format!("{key}/{layer}")])?) {
            (Some(_), None) => Err(self.error(format!("{key} has no entry for layer {layer}"))),
            (_, entry) => Ok(entry),
        }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.path, problem)
    }
}
