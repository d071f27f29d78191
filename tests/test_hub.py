"""Models from the hub: tokens, revisions, broken downloads and going offline."""

import json
import math
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from harness import Exited, Server, binary, checkpoint, tallow, write_cards
from hub import STRANGERS_TOKEN, TOKEN, Hub
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download

WEIGHTS = "model.safetensors"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def files(tmp_path):
    paths = checkpoint("llama-bf16", tmp_path / "original").iterdir()
    return {path.name: path.read_bytes() for path in paths if path.stem != "expected"}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.commit = hub.push(files | {"consolidated.safetensors": b"spare", "onnx/config.json": b"{}"}, "v1")
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        # The reference client has read this one already.
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        yield hub


@pytest.fixture
def serve(hub, tmp_path):
    """Returns the log of a server that has answered."""

    def serve(model="org/tiny", *options, **env):
        with Server(tmp_path, model, "--kv-cache", "8MiB", "--threads", "1", *options, env=env) as server:
            assert server.chat(ignore_eos=True)["usage"]["completion_tokens"] == 8
            return server.log

    return serve


def by_the_python_client(hub, tmp_path, name="config.json"):
    return hf_hub_download("org/tiny", name, endpoint=hub.url, cache_dir=tmp_path / "hf/hub")


def cached(tmp_path):
    folder = snapshot_download("org/tiny", cache_dir=tmp_path / "hf/hub", local_files_only=True)
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub, serve, files, tmp_path, monkeypatch):
    with pytest.raises(Exited, match="has not been downloaded, and HF_HUB_OFFLINE"):
        serve(**OFFLINE)
    assert "is supported" in tallow(tmp_path, "inspect", "org/tiny") and not hub.downloads
    assert f"org/tiny@{hub.commit}" in serve() and serve()
    assert sorted(hub.downloads) == sorted(files) and cached(tmp_path) == files

    hub.is_silent = True
    assert "the cached copy is used" in serve(HF_HUB_ETAG_TIMEOUT="1")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    assert serve() and "is supported" in tallow(tmp_path, "inspect", "org/tiny") and not hub.requests


def test_without_a_network(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(Exited, match="can't reach the hub: check the network"):
            serve(**nowhere)
        assert serve() and "the cached copy is used" in serve(**nowhere)


@pytest.mark.parametrize(
    "access, model, token, kind, message",
    [
        ("gated", "org/tiny", "", errors.GatedRepoError, "is gated: ask for access.*HF_TOKEN"),
        ("gated", "org/tiny", STRANGERS_TOKEN, errors.GatedRepoError, "is gated"),
        ("private", "org/tiny", "", errors.HfHubHTTPError, "If it is private, set HF_TOKEN"),
        ("private", "org/tiny", STRANGERS_TOKEN, errors.RepositoryNotFoundError, "If it is private"),
        ("public", "org/tiny", "hf_expired", errors.HfHubHTTPError, "refuses your token"),
        ("public", "org/tiny@v9", "", errors.RevisionNotFoundError, "no branch, tag or commit `v9`"),
        ("public", "org/SmolLM3-3", TOKEN, errors.RepositoryNotFoundError, "Did you mean HuggingFaceTB/SmolLM3-3B"),
    ],
)
def test_a_refusal_says_what_to_do(hub, serve, tmp_path, access, model, token, kind, message):
    hub.access, (id, _, revision) = access, model.partition("@")
    with pytest.raises(Exited, match=message) as refusal:
        serve(model, HF_TOKEN=token)
    assert not token or token not in str(refusal.value)
    # The official client must read the mock's answer the same way. It knows a bare 401 only over HTTPS.
    with pytest.raises(errors.HfHubHTTPError) as official:
        url = hf_hub_url(id, "config.json", revision=revision or None, endpoint=hub.url)
        get_hf_file_metadata(url, token=token or False, timeout=constants.DEFAULT_ETAG_TIMEOUT)
    assert official.type is kind


@pytest.mark.parametrize("access, is_in_file", [("gated", False), ("private", True)])
def test_a_token_opens_a_model(hub, serve, tmp_path, access, is_in_file):
    hub.access = access
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(f"{TOKEN if is_in_file else STRANGERS_TOKEN}\n")
    assert TOKEN not in serve(HF_TOKEN="" if is_in_file else f"{TOKEN}\r\n")


def test_a_revision_can_be_pinned(hub, serve, files):
    newer = hub.push(files | {"generation_config.json": b'{"top_k": 1}'}, "refs/pr/1")
    for env in {}, OFFLINE:
        for revision, commit in ("v1", hub.commit), (hub.commit, hub.commit), ("refs/pr/1", newer), ("main", newer):
            assert f"Using org/tiny@{commit}" in serve(f"org/tiny@{revision}", **env)
    assert hub.downloads.count(WEIGHTS) == 1


@pytest.mark.parametrize("name", [WEIGHTS, "chat_template.jinja"])
@pytest.mark.parametrize("fault", ["hang up", "error page"])
def test_a_broken_download_is_never_taken_for_whole(hub, serve, files, tmp_path, name, fault):
    hub.faults[name] = [fault] * 4
    with pytest.raises(Exited, match=f"can't download {name}"):
        serve(f"org/tiny@{hub.commit}")
    with pytest.raises(Exited, match="the cached copy is not whole"):
        serve(f"org/tiny@{hub.commit}", **OFFLINE)
    assert serve() and cached(tmp_path) == files


def test_a_download_that_is_killed_or_stalls_goes_on_with_the_missing_file(hub, serve, files, tmp_path):
    hub.faults[WEIGHTS] = ["stall"] * 2
    with subprocess.Popen([binary(), "serve", "org/tiny", "--port", "0", "--data-dir", tmp_path]) as first:
        has_stalled = hub.has_stalled.wait(60)
        first.kill()
    hub.downloads.clear()
    log = serve("org/tiny", "--log-format", "json", HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert any(json.loads(line)["message"].startswith("Downloading org/tiny: 100%") for line in log.splitlines())
    assert has_stalled and set(hub.downloads) == {WEIGHTS} and cached(tmp_path) == files


def test_an_update_that_fails_leaves_the_old_copy_in_use(hub, serve, files):
    serve()
    newer = hub.push(files | {WEIGHTS: files[WEIGHTS][:-2] + b"\0\0"})
    hub.faults[WEIGHTS] = ["hang up"] * 3
    assert hub.commit in serve() and hub.commit in serve(**OFFLINE) and newer in serve()


def test_a_copy_that_another_program_began_or_damaged_is_completed(hub, serve, files, tmp_path):
    by_the_python_client(hub, tmp_path)
    checkpoint("llama-bf16", tmp_path / "own")
    (card,) = write_cards(tmp_path, {"drafted": 'source = "own"\ndraft = "org/tiny"'})
    assert "goes without its draft" in serve(card, **OFFLINE)
    Path(by_the_python_client(hub, tmp_path, name=WEIGHTS)).write_bytes(b"Bad gateway")
    assert serve() and cached(tmp_path) == files


def test_an_edit_in_the_cache_is_set_aside(hub, serve, files, tmp_path):
    Path(by_the_python_client(hub, tmp_path, name="chat_template.jinja")).write_text("Mine")
    hub.push(files)
    assert Path(re.search(r"set aside as (\S+)", serve())[1]).read_text() == "Mine" and cached(tmp_path) == files


def test_quantization_settings_in_a_file_of_their_own_are_seen(hub, serve, tmp_path):
    files = {path.name: path.read_bytes() for path in checkpoint("awq", tmp_path / "awq").iterdir()}
    config = json.loads(files["config.json"])
    del config["quantization_config"]
    settings = json.dumps({"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}).encode()
    hub.push(files | {"config.json": json.dumps(config).encode(), "quant_config.json": settings})
    assert serve()


def test_no_weights_are_downloaded_in_vain(hub, serve, files):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Exited, match="another with --host or --port"):
        serve("org/tiny", "--port", taken.getsockname()[1])
    assert not hub.requests

    config, length = json.loads(files["config.json"]), int.from_bytes(files[WEIGHTS][:8], "little")
    header, offset = json.loads(files[WEIGHTS][8 : 8 + length]), 0
    header.pop("__metadata__", None)
    for tensor in header.values():
        tensor["shape"] = [{64: 1 << 18, 96: 1 << 20}.get(size, size) for size in tensor["shape"]]
        tensor["data_offsets"] = [offset, offset := offset + 2 * math.prod(tensor["shape"])]
    header = json.dumps(header).encode()
    huge = {WEIGHTS: len(header).to_bytes(8, "little") + header}
    sizes = {"hidden_size": 1 << 18, "num_attention_heads": 1 << 14, "intermediate_size": 1 << 20}
    for others, settings, message in [
        (huge, sizes, "of memory is free. Try a smaller model, or --quantize"),
        ({}, {"model_type": "mamba"}, "`mamba` is not supported; tallow supports .*llama"),
    ]:
        hub.push(files | others | {"config.json": json.dumps(config | settings).encode()})
        with pytest.raises(Exited, match=message):
            serve()
    hub.push({"config.json": b"{}", "tiny-Q4_K_M.gguf": b"GGUF"})
    with pytest.raises(Exited, match="not GGUF: name the model that it was made from"):
        serve()
    assert WEIGHTS not in hub.downloads


def test_a_cache_that_cannot_be_written_is_named(serve, tmp_path):
    with pytest.raises(Exited, match="can't write to .*HF_HOME"):
        serve(HF_HOME=str(tmp_path / "original/config.json"))
