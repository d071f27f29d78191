//! Hands libFuzzer the target that `scripts/fuzz` names.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tallow_fuzz::{Mutator, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| Target::named(&std::env::var("TALLOW_FUZZ_TARGET").unwrap()));
static MUTATOR: LazyLock<Mutator> = LazyLock::new(|| Mutator::new(&TARGET.seeds, fuzzer_mutate));

fuzz_target!(init: TARGET.sow(std::env::var("TALLOW_FUZZ_CORPUS").unwrap().as_ref()), |input: &[u8]| (TARGET.run)(input));

fuzz_mutator!(|buffer: &mut [u8], len: usize, limit: usize, seed: u32| {
    match MUTATOR.mutate(&buffer[..len], seed).filter(|mutant| mutant.len() <= limit) {
        Some(mutant) => {
            buffer[..mutant.len()].copy_from_slice(&mutant);
            mutant.len()
        }
        None => fuzzer_mutate(buffer, len, limit),
    }
});
