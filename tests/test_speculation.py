"""Drafts and kept quantizations make a server quicker, and change none of its answers."""

import json
import re
import shutil

from harness import FIXTURES, Server, checkpoint, write_cards

SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"enum": ["ab", "cd"]}}}}
REQUESTS = [{"temperature": 0}, {"seed": 1, "logprobs": True}, {"seed": 2, "response_format": SCHEMA}] * 2


def answers(server):
    replies = [server.chat(max_tokens=50, ignore_eos=True, **fields) for fields in REQUESTS]
    return [(reply["choices"], reply["usage"]["completion_tokens"]) for reply in replies]


def reverse_ids(folder, count=256):
    """Leaves the same model, with its first tokens numbered backwards."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token: count - 1 - id for token, id in vocab.items() if id < count}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    weights = bytearray((folder / "model.safetensors").read_bytes())
    data = 8 + int.from_bytes(weights[:8], "little")
    for name, tensor in json.loads(weights[8:data]).items():
        if "embed_tokens" in name or "lm_head" in name:
            start, size = data + tensor["data_offsets"][0], 2 * tensor["shape"][1]
            rows = [weights[start + row * size :][:size] for row in range(count)]
            weights[start : start + count * size] = b"".join(reversed(rows))
    (folder / "model.safetensors").write_bytes(weights)


def test_a_card_names_a_draft_model_beside_it(tmp_path):
    for name in "large", "small":
        checkpoint("llama-bf16", tmp_path / "cards" / name)
    [card] = write_cards(tmp_path / "cards", {"m": 'source = "large"\ndraft = "small"'})
    results = []
    for options in ["--draft-tokens", 0], ["--draft-tokens", 4], []:
        with Server(tmp_path, f"cards/{card}", *options) as server:
            results.append(answers(server))
    assert results[0] == results[1] == results[2]


def test_a_draft_model_may_have_another_tokenizer(tmp_path):
    checkpoint("llama-bf16", tmp_path / "large")
    reverse_ids(checkpoint("llama-bf16", tmp_path / "small"))
    results = []
    for draft in "large", "small":
        cards = write_cards(tmp_path, {"m": f'source = "large"\ndraft = "{draft}"\ndraft_tokens = 4'})
        with Server(tmp_path, *cards) as server:
            choices = server.chat(max_tokens=100, ignore_eos=True, seed=1)["choices"]
            # A step is counted only after its tokens are sent.
            server.chat(max_tokens=1)
            accepted = re.search(
                r'^tallow_draft_tokens_total.*"accepted"} (\d+)', server.http.get("/metrics").text, re.M
            )
            results.append((choices, int(accepted[1])))
    assert results[0] == results[1] and results[0][1] > 30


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

    (model / "model.safetensors").unlink()
    shutil.copytree(FIXTURES / "llama-f16", model, dirs_exist_ok=True)
    (tmp_path / "a file").touch()
    assert start()[0] == start("--cache-dir", "a file")[0] != first
