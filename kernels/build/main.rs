//! Prepares the GPU kernels for CUDA, for Metal or for the emulator, and declares them to Rust.

mod abi;
mod sources;

use std::env;
use std::error::Error;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const ALL_KERNELS: &str = "all.cpp";

fn main() -> Result {
    println!("cargo::rerun-if-changed=gpu");
    println!("cargo::rustc-check-cfg=cfg(gpu)");
    if !cfg!(any(feature = "cuda", feature = "metal", feature = "emulator")) {
        return Ok(());
    }
    println!("cargo::rustc-cfg=gpu");
    let (out, cuda) = (PathBuf::from(env::var("OUT_DIR")?), sources::join(ALL_KERNELS, &["gpu/cuda", "gpu"])?);
    fs::write(out.join("abi.rs"), abi::declare(&cuda)?)?;
    if cfg!(feature = "cuda") {
        compile_for_nvidia(&out.join("kernels.fatbin"), &cuda)?;
    }
    if cfg!(feature = "metal") {
        if env::var("CARGO_CFG_TARGET_OS")? != "macos" {
            return Err(
                "the metal feature is for macOS. Elsewhere, the emulator feature has --device metal-emulated".into()
            );
        }
        // Metal compiles it at start-up, so building needs no Xcode.
        fs::write(out.join("kernels.metal"), sources::join(ALL_KERNELS, &["gpu/metal", "gpu"])?)?;
    }
    #[cfg(feature = "emulator")]
    ["cuda", "metal"].into_iter().try_for_each(|language| compile_for_emulator(&out, language))?;
    Ok(())
}

/// Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for anything later.
fn compile_for_nvidia(fatbin: &Path, sources: &str) -> Result {
    let [home, extra_flags] = ["CUDA_HOME", "NVCC_APPEND_FLAGS"].map(|name| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name)
    });
    let source = fatbin.with_extension("cu");
    fs::write(&source, sources)?;
    let mut nvcc = Command::new(home.map_or("nvcc".into(), |home| Path::new(&home).join("bin/nvcc")));
    // Exact division is a subroutine, which every activation would call.
    nvcc.args(["--fatbin", "--std=c++20", "--prec-div=false", "--threads=0", "-o"]).arg(fatbin).arg(&source);
    nvcc.args(
        ["compute_80,code=sm_80", "compute_90a,code=sm_90a", "compute_90,code=compute_90"]
            .map(|target| format!("-gencode=arch={target}")),
    );
    unless_fresh(fatbin, (sources, extra_flags), || {
        let hint = "set CUDA_HOME to a CUDA toolkit, such as the one that scripts/setup-cuda installs";
        let status = nvcc.status().map_err(|error| format!("can't run nvcc ({error}): {hint}"))?;
        if status.success() { Ok(()) } else { Err("nvcc failed".into()) }
    })
}

#[cfg(feature = "emulator")]
fn compile_for_emulator(out: &Path, language: &str) -> Result {
    let (name, folders) =
        (format!("emulate_{language}"), ["gpu/emulator", "gpu"].map(|root| format!("{root}/{language}")));
    println!("cargo::rustc-link-search={}", out.display());
    println!("cargo::rustc-link-lib=static={name}");
    println!("cargo::rustc-link-lib=stdc++");
    let sources = sources::join("main.cpp", &[&folders[0], &folders[1], "gpu/emulator", "gpu"])?;
    let source = out.join(&name).with_extension("cpp");
    fs::write(&source, &sources)?;
    unless_fresh(&source, sources, || {
        let mut build = cc::Build::new();
        build.cpp(true).std("c++20").opt_level(2).debug(false).warnings(false).cargo_metadata(false);
        // A GPU faults on a misaligned access, so the emulator does too.
        build.flags(["-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]);
        Ok(build.define("ENTRY", &*format!("tallow_{name}")).file(&source).try_compile(&name)?)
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
