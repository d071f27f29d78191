"""Models that are split across ranks, through the binary."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Exited, Server, binary, checkpoint, user
from test_families import inspect


def test_two_models_share_four_ranks_and_answer_as_on_one(tmp_path):
    models = [checkpoint(f"families/{name}", tmp_path / name) for name in ("kimi-k3", "inkling")]

    def answers(ranks):
        def ask(model):
            reply = server.chat(model=model.name, messages=user("Tallow? " * 9), temperature=0, logprobs=True)
            return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

        options = "--kv-cache", "16MiB", "--tensor-parallel", ranks
        with Server(tmp_path, *models, *options) as server, ThreadPoolExecutor(8) as pool:
            found = list(pool.map(ask, models * 4))
            assert found == found[:2] * 4 and ("as 4 ranks" in server.log) == (ranks == 4)
            return found[0] + found[1]

    assert answers(4) == pytest.approx(answers(1), abs=0.02)


def test_a_rank_that_cannot_load_ends_the_server(tmp_path):
    """Only the last rank reads the last row of this matrix."""
    model = checkpoint("llama-f32", tmp_path / "tiny")
    weights = bytearray((model / "model.safetensors").read_bytes())
    end = int(re.search(rb'layers\.1\.mlp\.up_proj\.weight".*?"data_offsets":\[\d+,(\d+)', weights)[1])
    end += 8 + int.from_bytes(weights[:8], "little")
    weights[end - 4 : end] = b"\xff" * 4
    (model / "model.safetensors").write_bytes(weights)
    with pytest.raises(Exited, match=r"rank 2 failed: tensor model.layers.1.mlp.up_proj.weight: holds a NaN"):
        Server(tmp_path, model, "--tensor-parallel", "3")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_rank_that_fails_in_a_step_ends_the_requests_and_the_server(monkeypatch):
    # A limit on threads keeps the second rank from starting its step, unless the user is root.
    ordinary = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        monkeypatch.setenv("TALLOW_BINARY", shutil.copy(binary(), name))
        options = "--kv-cache 8MiB --tensor-parallel 3 --device reference".split()
        server = Server(folder, checkpoint("llama-f32", folder / "tiny"), *options, **ordinary)
        try:
            body = {"messages": user("Hi"), "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
                subprocess.run(["prlimit", "--pid", str(server.process.pid), "--nproc=1"], check=True, **ordinary)
                assert b'{"error":' in reply.read()
            assert server.process.wait(60) == 1 and re.search(r"^error: rank [12] failed", server.log, re.MULTILINE)
        finally:
            server.process.kill()


def test_host_experts_need_a_gpu(tmp_path):
    with pytest.raises(Exited, match="--host-experts is for a GPU"):
        Server(tmp_path, checkpoint("granite-moe", tmp_path / "moe"), "--device", "cpu", "--host-experts", "all")


def test_inspect_proposes_replicas_then_ranks_then_the_host(tmp_path):
    model = checkpoint("families/qwen3-moe", tmp_path / "moe")

    def proposal(kilobytes):
        return re.search(r"On 2 x .*?: (.*)", inspect(model, "--gpus", 2, "--memory", f"{kilobytes}kB")[1])[1]

    found = [re.sub(r", with .*", "", proposal(kilobytes)) for kilobytes in range(1800, 500, -20)]
    assert list(dict.fromkeys(found)) == [
        "2 replicas, each with --tensor-parallel 1",
        "--tensor-parallel 2",
        "--tensor-parallel 2 --host-experts 1",
        "it doesn't fit with a useful cache, even with any experts on the host",
    ]
