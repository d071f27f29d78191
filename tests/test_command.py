"""`tallow serve` as an operator meets it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
from harness import ROOT, Exited, Server, binary, checkpoint, tallow


def test_the_printed_curl_line_works_and_the_key_lasts(tmp_path):
    model, data = checkpoint("llama-bf16", tmp_path / "it's a $model"), tmp_path / "my 'data'"
    keys = set()
    for _ in range(2):
        with Server(tmp_path, model, "--data-dir", data, key=None) as server:
            reply = subprocess.run(server.curl_line, shell=True, capture_output=True, check=True)
            assert json.loads(reply.stdout)["model"] == model.name
            assert server.url.startswith("http://127.0.0.1:")
            keys.add((data / "owner.key").read_text().strip())
            assert not any(key in server.log for key in keys)
    assert len(keys) == 1 and (data / "owner.key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("encoding, newline, suffix", [("utf-8", "\n", "toml"), ("utf-8-sig", "\r\n", "TOML")])
def test_a_card_names_and_configures_a_model(tmp_path, encoding, newline, suffix):
    checkpoint("smollm3", tmp_path / "cards/weights")
    card = 'id = "House"\nsource = "weights"\naliases = ["h"]\nquantize = "w4"\ndefault_max_tokens = 5\n'
    (tmp_path / f"cards/house.{suffix}").write_text(card, encoding=encoding, newline=newline)
    with Server(tmp_path, f"cards/house.{suffix}") as server:
        reply = server.chat(model="H", max_tokens=None, ignore_eos=True)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("House", 5)


def test_sampling_defaults_come_from_the_checkpoint(tmp_path):
    model = checkpoint("llama-f16", tmp_path / "m")
    (model / "generation_config.json").write_text('{"top_k": 1}')
    with Server(tmp_path, model, "--device", "reference", "--threads", "1") as server:
        assert server.text() == server.text(temperature=0) != server.text(top_k=0, temperature=2, seed=1)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["nonesuch"], "`nonesuch` is not a folder.*smollm3-3b"),
        (["smolm2-135"], r"Did you mean smollm2-135m\?"),
        (["https://huggingface.co/Qwen/Qwen3-8B"], r"Did you mean Qwen/Qwen3-8B\?"),
        (["gguf"], "not GGUF: name the model that it was made from"),
        (["gguf/m.gguf"], "not GGUF"),
        (["."], "name the folder that has the weights"),
        (["latin.toml"], "latin.toml: .*save it as UTF-8"),
        (["m", "--config", "unmarked.toml"], "unmarked.toml: .*save it as UTF-8"),
        (["m", "--data-dir", "typo.toml/data"], "choose another with --data-dir"),
        (["m", "m"], "two models are named `m`"),
        (["m/model.safetensors"], "name its folder"),
        (["typo.toml"], "typo.toml(.|\n)*unknown field `sorce`"),
        (["truncated"], "model.safetensors: is truncated"),
        (["untemplated"], "no chat template"),
        (["m", "--device", "tpu"], "no `tpu` device"),
        (["m", "--quantize", "w5"], "w8, w4 and w3"),
        (["m", "--kv-cache", "1KB"], "too small"),
        (["m", "--kv-cache", "900TB"], "^[^\n]*memory is free: lower it"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, message):
    for name in "m", "truncated", "untemplated":
        checkpoint("autoround-w3", tmp_path / name)
    with (tmp_path / "truncated/model.safetensors").open("r+b") as file:
        file.truncate(40_000)
    (tmp_path / "untemplated/chat_template.jinja").unlink()
    (tmp_path / "typo.toml").write_text('id = "a"\nsorce = "m"\n')
    (tmp_path / "latin.toml").write_text('id = "café"', encoding="cp1252")
    (tmp_path / "unmarked.toml").write_text("port = 0", encoding="utf-16-le")
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/m.gguf").write_bytes(b"GGUF")
    with pytest.raises(Exited, match=message):
        Server(tmp_path, *arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac has Metal")
@pytest.mark.parametrize("device", ["cuda", "metal"])
def test_a_missing_gpu_says_what_to_do(tmp_path, device):
    with pytest.raises(Exited, match=f"(--features {device}`|nvidia-smi says), or pass --device cpu"):
        Server(tmp_path, checkpoint("awq", tmp_path / "m"), "--device", device, env={"CUDA_VISIBLE_DEVICES": ""})


def test_files_read_the_same_however_they_were_saved(tmp_path):
    issued, prompts = trustme.CA().issue_cert("127.0.0.1"), []
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        model = checkpoint("llama-f16", (folder := tmp_path / encoding) / "etc/weights")
        texts = {
            "tallow.toml": 'models = ["house.toml", "smollm2-135m=weights"]\ntls_cert = "a.pem"\ntls_key = "a.pem"\n',
            "house.toml": 'id = "café"\nbase = "smollm2-135m"\ninstructions = """\nOne.\nTwo.\n"""\n',
            "a.pem": issued.private_key_and_cert_chain_pem.bytes().decode(),
            "owner.key": "sk-mine\n",
        } | {f"weights/{path.name}": path.read_text() for path in model.iterdir() if path.suffix != ".safetensors"}
        for name, text in texts.items():
            (folder / "etc" / name).write_text(text, encoding=encoding, newline=newline)
        with Server(folder, "--config", "etc/tallow.toml", "--data-dir", "etc", key=None) as server:
            reply = json.loads(subprocess.check_output(f"{server.curl_line.strip()} --insecure", shell=True))
            prompts.append((reply["model"], reply["usage"]["prompt_tokens"]))
    assert prompts == [("café", prompts[0][1])] * 3


def test_json_logs_are_json_from_the_first_line_to_the_last(tmp_path):
    with Server(tmp_path, checkpoint("awq", tmp_path / "m"), "--log-format", "json") as server:
        server.chat()
    messages = " ".join(json.loads(line)["message"] for line in server.log.splitlines())
    assert "Loaded m" in messages and "Listening on" in messages
    assert (
        json.loads(tallow(tmp_path, "serve", "none", "--port", "0", "--log-format", "json", status=1))["level"]
        == "ERROR"
    )


def test_no_log_filter_hides_the_address(tmp_path):
    with Server(
        tmp_path, checkpoint("awq", tmp_path / "m"), "--log-format", "json", env={"TALLOW_LOG": "error"}
    ) as server:
        assert server.chat() and "Loaded" not in server.log


def test_every_command_explains_its_arguments():
    commands, seen = [[]], ""
    for command in commands:
        text = subprocess.check_output([binary(), *command, "--help"], text=True)
        listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
        commands += [[*command, name] for name in re.findall(r"^  (\S+)", listed, re.M) if name != "help"]
        assert not re.search(r"^  (<\w+>|\[\w+\]) *$", text, re.M), text
        seen += text
    assert ["key", "revoke"] in commands and "First steps" in seen and "Catalog ids: granite" in seen
    manual = (ROOT / "docs/serving.md").read_text()
    flags = re.findall(r"^ +(--[a-z-]+)", subprocess.check_output([binary(), "serve", "--help"], text=True), re.M)
    assert len(flags) > 20 and [flag for flag in flags if f"`{flag}`" not in manual] == []


def test_only_a_new_account_starts_a_ledger(tmp_path):
    (tmp_path / "data").mkdir()
    for command in ["backup", tmp_path / "copy"], ["key", "create", "ana"], ["usage"]:
        assert "there is no ledger in" in tallow(tmp_path, *command, status=1)
    assert not any((tmp_path / "data").iterdir())


def test_a_release_archive_serves_by_itself(tmp_path, monkeypatch):
    environment = {**os.environ, "BINARIES": os.path.dirname(binary()), "FEATURES": ""}
    archive = subprocess.check_output([ROOT / "scripts/release"], cwd=tmp_path, env=environment, text=True).strip()
    assert Path(f"{archive}.sha256").read_text().split()[0] == hashlib.sha256(Path(archive).read_bytes()).hexdigest()
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)
    monkeypatch.setenv("TALLOW_BINARY", shutil.move(next(tmp_path.glob("tallow-*/tallow")), tmp_path))
    shutil.rmtree(next(tmp_path.glob("tallow-*")))
    with Server(tmp_path, f"smollm2-135m={checkpoint('awq', tmp_path / 'm')}") as server:
        assert server.chat()["model"] == "smollm2-135m" and "<title>" in server.http.get("/").text
