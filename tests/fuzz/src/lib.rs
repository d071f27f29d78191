//! The fuzzer's targets. Each takes JSON, and starts from the data of the ordinary tests.

mod checkpoints;
mod dialects;
mod mutator;
mod requests;
mod schemas;

#[path = "../../../crates/chat/tests/common/mod.rs"]
mod chat_tests;
#[path = "../../../crates/grammar/tests/common/mod.rs"]
mod grammar_tests;

use std::fs;
use std::path::{Path, PathBuf};

pub use mutator::Mutator;
use serde_json::Value;

pub struct Target {
    pub seeds: Vec<Value>,
    /// Panics at a fault.
    pub run: fn(&[u8]),
}

impl Target {
    pub fn named(name: &str) -> Self {
        match name {
            "requests" => Self { seeds: requests::seeds(), run: requests::run },
            "dialects" => Self { seeds: dialects::seeds(), run: dialects::run },
            "schemas" => Self { seeds: schemas::seeds(), run: schemas::run },
            "checkpoints" => Self { seeds: checkpoints::seeds(), run: checkpoints::run },
            _ => panic!("there is no target `{name}`, only requests, dialects, schemas and checkpoints"),
        }
    }

    pub fn sow(&self, corpus: &Path) {
        for (index, seed) in self.seeds.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed.to_string()).unwrap();
        }
    }
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn text(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

fn listing(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}
