use std::path::Path;

use tallow_engine::{Generation, Sample};
use tallow_kernels::Backend;
use tallow_model::Model;

pub fn fixture(name: &str, backend: &dyn Backend) -> Box<dyn Model> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name);
    tallow_model::load(&folder, backend, Default::default()).unwrap()
}

pub fn samples(generation: Generation) -> Vec<Sample> {
    generation.map(|output| output.unwrap().sample).collect()
}
