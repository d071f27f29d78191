"""Checks as much of the Metal back end as Linux can: its Rust for Apple silicon, and its kernels' language.

No Metal compiler runs here. But Apple's is a clang, and clang's C++ for OpenCL has the same address spaces, and one
more: a generic one, to which any pointer converts. So the kernels are compiled as that, and may not use it.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tallow/apple"
# Older than the project's Rust, so what it compiles can't use the newest features.
PACKAGES = ["rust=1.96", "rust-std-aarch64-apple-darwin=1.96", "clang-19"]

ALLOW_CPP17 = r"""_Pragma("clang diagnostic push") _Pragma("clang diagnostic ignored \"-Wpre-c++17-compat\"")"""
RESTORE_WARNINGS = '_Pragma("clang diagnostic pop")'
# What the two languages only spell differently.
SPELLINGS = {
    r" \[\[(thread_position|threadgroup|threads_per)\S+\]\];": " = {};",
    r"\[\[kernel\]\]": "__kernel",
    r"constant Args&": "const device Args&",
    r"\b(Pair|half2|float4|uint4)\(": r"metal::make<\1>(",
    # Metal 3.2 is C++14, but takes this too.
    "if constexpr": f"{ALLOW_CPP17} if constexpr {RESTORE_WARNINGS}",
}
FORBIDDEN_WORDS = r"\b(double|long long|goto|new|delete|virtual|noexcept|try|kernel|vertex|fragment)\b"
CLANG_FLAGS = (
    "--target=spir64 -xclcpp -cl-std=clc++2021 -cl-no-stdinc -fsyntax-only -Xclang -ast-dump=json -Werror -Wall "
    "-Wpre-c++17-compat -Wno-unknown-attributes -Wno-parentheses -Wno-return-type -Wno-unused"
).split()

Node = dict[str, Any]


def install_tools() -> None:
    record = TOOLS / "packages"
    if not record.exists() or record.read_text().split() != PACKAGES:
        subprocess.run(["micromamba", "create", "-qy", "-p", TOOLS, "-c", "conda-forge", *PACKAGES], check=True)
        record.write_text(" ".join(PACKAGES))


def check_rust() -> str:
    """Returns the source that the binary would hand to Metal."""
    environment = os.environ | {
        "PATH": f"{TOOLS / 'bin'}:{os.environ['PATH']}",
        "CARGO_TARGET_DIR": str(TOOLS / "target"),
        # Dependencies' C needs Apple's SDK, and nothing is linked, so it is skipped.
        "CC_aarch64_apple_darwin": "true",
        "AR_aarch64_apple_darwin": "true",
    }
    command = [str(TOOLS / "bin/cargo"), "clippy", "--locked", "--target=aarch64-apple-darwin", "--package=tallow"]
    command += ["--ignore-rust-version", "--features=metal", "--message-format=json-render-diagnostics"]
    # This toolchain isn't the project's, and neither are its lints of style.
    command += ["--", "--deny=warnings", "--allow=clippy::all"]
    cargo = subprocess.run(command, cwd=HERE, env=environment, stdout=subprocess.PIPE)
    if cargo.returncode:
        sys.exit("The Rust doesn't compile cleanly for Apple silicon.")
    outputs = [message for message in map(json.loads, cargo.stdout.splitlines()) if "out_dir" in message]
    [folder] = [message["out_dir"] for message in outputs if "tallow-kernels" in message["package_id"]]
    return (Path(folder) / "kernels.metal").read_text()


def type_of(node: Node) -> str:
    return str(node["type"].get("desugaredQualType", node["type"]["qualType"]))


def address_space_faults(node: Node, function: str = "program scope") -> Iterator[str]:
    # What the compiler adds may be generic, but a lambda's class has its author's parameters.
    if node.get("isImplicit") and node["kind"] != "CXXRecordDecl":
        return
    kind, name, children = node.get("kind", ""), node.get("name"), node.get("inner", [])
    if kind in ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl") and name != "operator()":
        function = f"{name}()"
        if "__generic" in node["type"]["qualType"].partition("(")[0]:
            yield f"the result of {function} has no address space"
    is_typed = kind in ("VarDecl", "ParmVarDecl", "FieldDecl") or re.fullmatch("(CStyle|CXX.*)CastExpr", kind)
    if is_typed and "__generic" in type_of(node):
        yield f"in {function}, {name or 'a cast'} has no address space"
    if kind == "VarDecl" and "__global" in type_of(node).rpartition("*")[2] and node.get("constexpr"):
        yield f"in {function}, {name} must be CONSTANT"
    if owner := method_owner(node):
        if re.search("__global|__local", owner):
            yield f"in {function}, a method is called on {owner}, which is not a thread's own"
    for child in children:
        yield from address_space_faults(child, function)


def method_owner(node: Node) -> str | None:
    """Copying is not a method: Metal has it for every address space."""
    match node:
        case {"kind": "CXXMemberCallExpr", "inner": [{"inner": [owner]}, *_]}:
            pass
        case {"kind": "CXXOperatorCallExpr", "inner": [callee, owner, *_]} if "operator=" not in str(callee):
            pass
        case _:
            return None
    while owner["kind"] == "ImplicitCastExpr":
        [owner] = owner["inner"]
    return type_of(owner)


def kernel_faults(source: str) -> list[str]:
    for metal, opencl in SPELLINGS.items():
        source = re.sub(metal, opencl, source)
    words = re.findall(FORBIDDEN_WORDS, re.sub("//.*", "", source))
    command = [str(TOOLS / "bin/clang-19"), *CLANG_FLAGS, f"-I{HERE}", "-"]
    clang = subprocess.run(command, input=source, capture_output=True, text=True)
    faults = [clang.stderr] if clang.returncode else address_space_faults(json.loads(clang.stdout))
    return sorted({*faults, *(f"Metal 3.2 reserves or lacks `{word}`" for word in words)})


def main() -> None:
    install_tools()
    source = check_rust()
    faults = kernel_faults(source)
    # So that a clang which reports things differently can't pass everything.
    prelude = source.partition("ABI CONSTANT int WARP")[0] + "struct S { int f() const; int operator[](int); };\n"
    for mistake in (HERE / "mistakes.txt").read_text().splitlines():
        if not kernel_faults(prelude + mistake):
            faults.append(f"this check misses `{mistake}`")
    if faults or kernel_faults(prelude):
        sys.exit("\n".join(faults) or "this check finds fault with anything")
    print("The Metal back end passes the checks that need no Mac.")


if __name__ == "__main__":
    main()
