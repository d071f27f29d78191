"""The GPU back ends through the binary, in the emulator: choosing and checking them, and the bundle for a card."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Exited, Server, binary, checkpoint

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no emulator")


def test_the_kernels_are_checked_and_the_cache_fills_the_device(tmp_path):
    model = checkpoint("autoround-w3", tmp_path / "tiny")
    with Server(tmp_path, model, "--device", "cuda-emulated") as server:
        assert server.chat()["usage"]["completion_tokens"] > 0
        assert "on the CUDA emulator" in server.log and " kernels in " in server.log
        # Nine tenths of the emulator's 1 GiB, less two staging areas of 96 MiB and the scratch.
        assert "KV cache: 7" in server.log
    with pytest.raises(Exited, match="of memory is free"):
        Server(tmp_path, model, "--device", "cuda-emulated", "--kv-cache", "1GiB")


@pytest.mark.parametrize("fixture", ["autoround-w3", "autoround-granite-moe"])
def test_metal_answers_as_the_reference_does(tmp_path, fixture):
    model, logprobs = checkpoint(fixture, tmp_path / "tiny"), {}
    for device in ["reference", "metal-emulated"]:
        with Server(tmp_path, model, "--device", device) as server:
            reply = server.chat(temperature=0, max_tokens=6, logprobs=True)
            logprobs[device] = {(at, token["token"]): token["logprob"] for at, token in tokens_of(reply)}
    assert len(logprobs["reference"]) == 6
    assert logprobs["metal-emulated"] == pytest.approx(logprobs["reference"], abs=0.1)
    assert "on the Metal emulator" in server.log and " kernels in " in server.log
    # The host needs that memory too, so the cache gets only half.
    assert "KV cache: 4" in server.log


def tokens_of(reply):
    return enumerate(reply["choices"][0]["logprobs"]["content"])


def test_the_bundle_for_a_gpu_host_runs(tmp_path):
    environment = {**os.environ, "BINARIES": str(Path(binary()).parent), "XZ_OPT": "-0"}
    subprocess.run([ROOT / "scripts/gpu-check", "bundle.tar.xz"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "bundle.tar.xz").stat().st_size < 60 << 20
    subprocess.run(["tar", "xf", "bundle.tar.xz"], cwd=tmp_path, check=True)
    command = [sys.executable, "gpu-check/run.py", "--device", "cuda-emulated"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in [
        "cases agree with their references",
        "kimi-k3-w3",
        "  mxfp4",
        "llama-small  decode",
        "the same tokens",
        "2 ranks",
    ]:
        assert line in result.stdout
