//! Sets of JSON types.

use serde_json::Value;

bitflags::bitflags! {
    #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub struct Types: u8 {
        const NULL = 1;
        const BOOLEAN = 2;
        const INTEGER = 4;
        /// The numbers that are not integers.
        const FRACTION = 8;
        const STRING = 16;
        const ARRAY = 32;
        const OBJECT = 64;
    }
}

impl Types {
    /// Reads a `type` keyword.
    pub fn named(names: &Value) -> Option<Self> {
        if let Value::Array(names) = names {
            return names.iter().try_fold(Self::empty(), |types, name| Some(types | Self::named(name)?));
        }
        Some(match names.as_str()? {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::INTEGER | Self::FRACTION,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }
}
