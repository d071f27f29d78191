//! Changes JSON a value at a time, as changes to its bytes would seldom get past the JSON parser.

use std::collections::BTreeMap;

use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// libFuzzer's own mutation: it takes a buffer, the length in use and the most allowed, and gives the new length.
type Scramble = fn(&mut [u8], usize, usize) -> usize;

pub struct Mutator {
    /// Every part of the seeds, by the key that it stands under. A list's items stand under `key[]`.
    parts: BTreeMap<String, Vec<Value>>,
    extremes: Vec<Value>,
    scramble: Scramble,
}

impl Mutator {
    pub fn new(seeds: &[Value], scramble: Scramble) -> Self {
        let powers = [4, 8, 16, 20, 24, 31, 32, 53, 63].into_iter().flat_map(|bit| [(1u64 << bit) - 1, 1 << bit]);
        let others =
            json!([null, true, false, "", [], {}, -1, 0, 1, 2, 3, 0.5, -0.0, 1e-320, 1e308, i64::MIN, u64::MAX]);
        let extremes = powers.map(Value::from).chain(others.as_array().unwrap().clone()).collect();
        let mut mutator = Self { parts: BTreeMap::new(), extremes, scramble };
        seeds.iter().for_each(|seed| mutator.learn("", seed));
        mutator
    }

    /// `None` leaves this turn to a change of bytes.
    pub fn mutate(&self, input: &[u8], seed: u32) -> Option<Vec<u8>> {
        let mut random = ChaCha8Rng::seed_from_u64(seed.into());
        let mut value = serde_json::from_slice(input).ok().filter(|_| random.random_bool(0.98))?;
        self.descend("", &mut value, &mut random);
        serde_json::to_vec(&value).ok()
    }

    fn learn(&mut self, key: &str, value: &Value) {
        let known = self.parts.entry(key.into()).or_default();
        if !known.contains(value) {
            known.push(value.clone());
        }
        match value {
            Value::Object(members) => members.iter().for_each(|(key, member)| self.learn(key, member)),
            Value::Array(items) => items.iter().for_each(|item| self.learn(&format!("{key}[]"), item)),
            _ => {}
        }
    }

    fn descend(&self, key: &str, value: &mut Value, random: &mut ChaCha8Rng) {
        let child = match &mut *value {
            Value::Object(members) => members.iter_mut().map(|(key, member)| (key.clone(), member)).choose(random),
            Value::Array(items) => items.iter_mut().choose(random).map(|item| (format!("{key}[]"), item)),
            _ => None,
        };
        match child.filter(|_| random.random_bool(0.75)) {
            Some((key, child)) => self.descend(&key, child, random),
            None => self.change(key, value, random),
        }
    }

    /// Most often a part that has stood under this key.
    fn part(&self, key: &str, random: &mut ChaCha8Rng) -> Value {
        let alike = self.parts.get(key).filter(|_| random.random_bool(0.7));
        let parts = alike.unwrap_or_else(|| self.parts.values().choose(random).unwrap());
        parts.choose(random).unwrap().clone()
    }

    fn change(&self, key: &str, value: &mut Value, random: &mut ChaCha8Rng) {
        match (random.random_range(0..8), value) {
            (0..4, Value::Object(members)) => {
                let donor = self.part(if random.random() { key } else { "" }, random);
                let member = donor.as_object().and_then(|donor| donor.iter().choose(random));
                members.extend(member.map(|(key, member)| (key.clone(), member.clone())));
            }
            (4 | 5, Value::Object(members)) => {
                members.keys().choose(random).cloned().and_then(|key| members.shift_remove(&key));
            }
            (0..3, Value::Array(items)) => {
                items.insert(random.random_range(0..=items.len()), self.part(&format!("{key}[]"), random));
            }
            (3..5, Value::Array(items)) if !items.is_empty() => drop(items.remove(random.random_range(0..items.len()))),
            (5, Value::Array(items)) => items.extend_from_within(random.random_range(0..=items.len())..),
            (0..4, Value::String(text)) => {
                let mut bytes = [text.as_bytes(), &[0; 16]].concat();
                let len = (self.scramble)(&mut bytes, text.len(), text.len() + 16);
                *text = String::from_utf8_lossy(&bytes[..len]).into();
            }
            (0..3, Value::Number(number)) if let Some(whole) = number.as_i64() => {
                let near = [whole.saturating_add(1), whole.saturating_sub(1), whole.saturating_mul(2), whole / 2];
                *number = (*near.choose(random).unwrap()).into();
            }
            (3..5, value @ Value::Number(_)) | (7, value) => *value = self.extremes.choose(random).unwrap().clone(),
            (_, value) => *value = self.part(key, random),
        }
    }
}
