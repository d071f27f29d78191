"""Drafts and kept quantizations make a server quicker, and change none of its answers."""

import json
import shutil

import pytest
from harness import FIXTURES, Exited, Server, checkpoint, write_cards

SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"enum": ["ab", "cd"]}}}}
REQUESTS = [{"temperature": 0}, {"seed": 1, "logprobs": True}, {"seed": 2, "response_format": SCHEMA}] * 2


def answers(server):
    replies = [server.chat(max_tokens=50, ignore_eos=True, **fields) for fields in REQUESTS]
    return [(reply["choices"], reply["usage"]["completion_tokens"]) for reply in replies]


def test_a_card_names_a_draft_model_beside_it(tmp_path):
    for name in "large", "small":
        checkpoint("llama-bf16", tmp_path / "cards" / name)
    [card] = write_cards(tmp_path / "cards", {"m": 'source = "large"\ndraft = "small"'})
    results = []
    for options in ["--draft-tokens", 0], ["--draft-tokens", 4], []:
        with Server(tmp_path, f"cards/{card}", *options) as server:
            results.append(answers(server))
    assert results[0] == results[1] == results[2]


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    checkpoint("llama-bf16", tmp_path / "large")
    path = checkpoint("llama-bf16", tmp_path / "small") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(Exited, match="a draft model needs the tokenizer of m"):
        Server(tmp_path, *write_cards(tmp_path, {"m": 'source = "large"\ndraft = "small"'}))


def test_a_quantization_is_kept_for_as_long_as_it_is_right(tmp_path):
    model = checkpoint("llama-bf16", tmp_path / "m")

    def start(*options):
        with Server(tmp_path, model, "--quantize", "w4", *options) as server:
            files = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("*/*/*")}
            return server.chat(seed=1, logprobs=True)["choices"], files

    first, files = start()
    assert files and start() == (first, files)

    cut, flipped, *whole = files
    cut.write_bytes(cut.read_bytes()[:-40])
    flipped.write_bytes(bytes(byte ^ 1 for byte in flipped.read_bytes()))
    answer, mended = start()
    assert answer == first and all(mended[path] == files[path] for path in whole)

    shutil.copytree(FIXTURES / "llama-f16", model, dirs_exist_ok=True)
    (tmp_path / "a file").touch()
    assert start()[0] == start("--cache-dir", "a file")[0] != first
