//! Compiles the CUDA kernels, for GPUs or for the emulator, and declares them to Rust.

mod abi;

use std::env;
use std::error::Error;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const ALL_KERNELS: &str = "gpu/all.cu";

fn main() -> Result {
    println!("cargo::rerun-if-changed=gpu");
    println!("cargo::rustc-check-cfg=cfg(gpu)");
    if !cfg!(any(feature = "cuda", feature = "emulator")) {
        return Ok(());
    }
    println!("cargo::rustc-cfg=gpu");
    let (out, sources) = (PathBuf::from(env::var("OUT_DIR")?), read_files("gpu")?);
    fs::write(out.join("abi.rs"), abi::declare(&sources)?)?;
    if cfg!(feature = "cuda") {
        compile_for_gpus(&out.join("kernels.fatbin"), &sources)?;
    }
    #[cfg(feature = "emulator")]
    compile_for_emulator(&out.join("libemulator.a"), &sources)?;
    Ok(())
}

/// Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for anything later.
fn compile_for_gpus(fatbin: &Path, sources: &str) -> Result {
    let [home, extra_flags] = ["CUDA_HOME", "NVCC_APPEND_FLAGS"].map(|name| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name)
    });
    let mut nvcc = Command::new(home.map_or("nvcc".into(), |home| Path::new(&home).join("bin/nvcc")));
    nvcc.args(["--fatbin", "--std=c++20", "--threads=0", ALL_KERNELS, "-o"]).arg(fatbin);
    nvcc.args(["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]);
    unless_fresh(fatbin, (sources, extra_flags), || {
        let hint = "set CUDA_HOME to a CUDA toolkit, such as the one that scripts/setup-cuda installs";
        let status = nvcc.status().map_err(|error| format!("can't run nvcc ({error}): {hint}"))?;
        if status.success() { Ok(()) } else { Err("nvcc failed".into()) }
    })
}

#[cfg(feature = "emulator")]
fn compile_for_emulator(library: &Path, sources: &str) -> Result {
    println!("cargo::rustc-link-search={}", env::var("OUT_DIR")?);
    println!("cargo::rustc-link-lib=static=emulator");
    println!("cargo::rustc-link-lib=stdc++");
    unless_fresh(library, (sources, read_files("gpu/emulator")?), || {
        let mut build = cc::Build::new();
        build.cpp(true).std("c++20").opt_level(2).debug(false).warnings(false).cargo_metadata(false);
        // A GPU faults on a misaligned access, so the emulator does too.
        build.flags(["-xc++", "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]);
        Ok(build.file(ALL_KERNELS).try_compile("emulator")?)
    })
}

/// Cargo goes by file times, and compiling takes a minute, so this goes by contents.
fn unless_fresh(product: &Path, inputs: impl Hash, make: impl FnOnce() -> Result) -> Result {
    let mut hasher = DefaultHasher::new();
    (inputs, include_str!("main.rs")).hash(&mut hasher);
    let (stamp, hash) = (product.with_extension("hash"), hasher.finish().to_string());
    if !fs::read_to_string(&stamp).is_ok_and(|old| old == hash) {
        fs::write(&stamp, "")?;
        make()?;
        fs::write(&stamp, hash)?;
    }
    Ok(())
}

/// The text of a folder's own files, in order of name.
fn read_files(folder: &str) -> Result<String> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().filter(|path| path.is_file()).map(|path| Ok(fs::read_to_string(path)?)).collect()
}
