"""Requests that are still queued, or still reading their prompt."""

import contextlib

import pytest
from formats import FORMATS
from harness import Server, checkpoint, eventually, user, write_cards

PROMPT_TOKENS = 100_000
SIGNS_OF_LIFE = [": keep-alive", "event: response.in_progress", "event: ping"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its cache holds one long prompt, which takes minutes to read."""
    folder = tmp_path_factory.mktemp("waiting")
    config = checkpoint("llama-f32", folder / "weights") / "config.json"
    config.write_text(config.read_text().replace('embeddings": 2048', f'embeddings": {2 * PROMPT_TOKENS}'))
    cards = write_cards(folder, {"slow": 'source = "weights"\nprice = { input = 1, output = 1 }'})
    with Server(folder, *cards, "--device", "reference", "--threads", 1, "--kv-cache", "38MB") as server:
        yield server


def shows(server, *lines):
    return all(f"tallow_{line}\n" in server.http.get("/metrics").text.replace('{model="slow"}', "") for line in lines)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_in_the_queue_or_the_prompt_frees_and_settles(server, stream):
    leaver = server.customer(f"leaver-{stream}", "--credit", "1")
    with server.raw_post(leaver.key, messages=user("7" * PROMPT_TOKENS), stream=stream):
        eventually(lambda: shows(server, "running_requests 1"))
        with server.raw_post(leaver.key, messages=user("8" * PROMPT_TOKENS), stream=stream):
            eventually(lambda: shows(server, "queued_requests 1"))
        [queued] = eventually(lambda: leaver.usage()["requests"])
    eventually(lambda: leaver.usage()["balance"]["reserved"] == "0.00")
    begun = leaver.usage()["requests"][0]
    assert (queued["outcome"], queued["prompt_tokens"], queued["cost"]) == ("abandoned", 0, "0.00")
    assert (begun["outcome"], begun["completion_tokens"]) == ("abandoned", 0) and begun["prompt_tokens"] < PROMPT_TOKENS
    eventually(lambda: 'kv_cache_usage_perc{model_name="slow"} 0.0\n' in server.http.get("/metrics").text)


def test_streams_are_kept_alive_in_the_queue_and_the_prompt(server):
    with contextlib.ExitStack() as stack:
        apis = [format(server, model="slow") for format in FORMATS]
        bodies = [api.body(str(digit) * PROMPT_TOKENS) | {"stream": True} for digit, api in enumerate(apis)]
        streams = [
            stack.enter_context(server.http.stream("POST", api.path, json=body)).iter_lines()
            for api, body in zip(apis, bodies, strict=True)
        ]
        for lines, sign in zip(streams, SIGNS_OF_LIFE, strict=True):
            # The first may be part of the stream's opening.
            assert sign in lines and sign in lines
        assert shows(server, "running_requests 1", "queued_requests 2", "first_token_seconds_count 0")
