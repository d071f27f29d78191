"""The Chat Completions contract, on tiny random models."""

import json

import httpx
import pytest
from harness import KEY, Server, checkpoint, eventually, user

PATH = "/v1/chat/completions"
END_OF_TURN = "271"


def refusal(response):
    assert response.headers["x-request-id"] == response.headers["request-id"]
    error = response.json()["error"]
    return response.status_code, error["type"], error["message"]


def test_models_and_health(tiny):
    assert [(model.id, model.context_length) for model in tiny.openai.models.list()] == [("Tiny", 2048), ("moe", 2048)]
    assert tiny.openai.models.retrieve("MOE").id == "moe"
    assert refusal(tiny.http.get("/v1/models/org/none"))[0] == 404
    assert httpx.get(f"{tiny.url}/health").status_code == 200
    assert [tiny.chat(model=name)["model"] for name in (None, "tINY", "moe")] == ["Tiny", "Tiny", "moe"]


@pytest.mark.parametrize("method, path", [("POST", "/v1/embeddings"), ("GET", PATH), ("GET", "/nothing")])
def test_anything_else_is_a_404(tiny, method, path):
    assert refusal(tiny.http.request(method, path))[0] == 404


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"bearer {KEY}"}, 400),
        ({"x-api-key": KEY, "Authorization": "Bearer other"}, 400),
    ],
)
def test_the_key_is_checked_first(tiny, headers, status):
    kind = "authentication_error" if status == 401 else "invalid_request_error"
    assert refusal(httpx.post(tiny.url + PATH, headers=headers, content="{"))[:2] == (status, kind)


@pytest.mark.parametrize("path, status", [(PATH, 401), ("/v1/embeddings", 404)])
def test_a_refusal_reaches_a_client_that_is_still_sending(tiny, path, status):
    assert {
        tiny.http.post(path, headers={"Authorization": "x"}, content=b" " * (8 << 20)).status_code for _ in range(5)
    } == {status}


def test_an_oversized_body_is_refused(tiny):
    body = b" " * (32 * 2**20 + 1)
    for content in body, iter([body]):
        assert refusal(tiny.http.post(PATH, content=content))[:2] == (413, "invalid_request_error")


@pytest.mark.parametrize(
    "body", [b"", b'{"max_tokens": "1", ', b'{"messages": []} x', b'{"model": "\xff"}', b"[" * 9999]
)
def test_broken_json_is_a_400(tiny, body):
    assert refusal(tiny.http.post(PATH, content=body))[:2] == (400, "invalid_request_error")


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"max_tokens": "100"}, "max_tokens"),
        ({"messages": None}, "messages"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"messages": user([{"type": "text", "text": 3}])}, "messages[0].content[0]"),
        ({"stop": [1]}, "stop[0]"),
        ({"response_format": "json"}, "response_format"),
        ({"response_format": ["text"]}, "response_format"),
        ({"response_format": {}}, "type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema"),
    ],
)
def test_a_wrong_type_is_a_422_before_the_model_is_looked_up(tiny, fields, named):
    status, _, message = refusal(tiny.post(model="none", **fields))
    assert status == 422 and named in message
    assert message.startswith("Failed to deserialize the JSON body into the target type: ")


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"model": "none", "messages": [], "max_tokens": 0}, "unknown model: none"),
        ({"messages": [], "temperature": 9}, "No user message provided"),
        ({"temperature": -1}, "temperature must be between 0 and 2"),
        ({"top_p": 1.5}, "top_p must be between 0 and 1"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"logit_bias": {"272": 1}}, "logit_bias must be between 0 and 271"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs must be between 0 and 20"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image"),
        ({"chat_template_kwargs": {"messages": []}}, "`messages`"),
    ],
)
def test_a_bad_value_is_a_400_that_names_it(tiny, fields, message):
    status, kind, actual = refusal(tiny.post(**fields))
    assert (status, kind) == (400, "invalid_request_error") and message in actual


def test_a_long_prompt_is_refused_and_a_long_answer_clamped(tiny):
    overhead = tiny.chat(messages=user(""))["usage"]["prompt_tokens"]
    response = tiny.post(messages=user("7" * 3000), stream=True)
    assert refusal(response)[2] == f"prompt is too long: {3000 + overhead} tokens > 2047 maximum"
    assert response.json()["error"]["code"] == "context_length_exceeded"
    reply = tiny.chat(messages=user("7" * 2000), max_tokens=10**9, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


def test_a_prompt_larger_than_the_pool_stalls_nobody(tmp_path):
    with Server(tmp_path, checkpoint("llama-f32", tmp_path / "m"), "--kv-cache", "32KiB") as server:
        assert refusal(server.post(messages=user("7" * 500)))[2].startswith("prompt is too long")
        assert server.chat(ignore_eos=True)["usage"]["completion_tokens"] == 8


def test_nulls_unknown_fields_and_any_content_type_are_accepted(tiny):
    nulls = dict.fromkeys(["model", "stop", "stream", "temperature", "tools", "response_format", "logit_bias"])
    body = json.dumps({"messages": user("Hi"), "max_completion_tokens": 3, "n": 4, "novel": {"a": [1]}, **nulls})
    response = tiny.http.post(PATH, content=body.encode("utf-8-sig"), headers={"Content-Type": "text/plain"})
    assert len(response.json()["choices"]) == 1 and response.json()["usage"]["completion_tokens"] <= 3


def test_sampling_fields_take_effect(tiny):
    def text(**fields):
        return tiny.text(max_tokens=40, ignore_eos=True, **fields)

    greedy = text(temperature=0)
    assert text(top_k=1) == text(top_p=0) == text(min_p=1) == greedy
    assert text(seed=-1) == text(seed=-1) != text(seed=2)
    assert text() != text()
    favoured = {"temperature": 0, "logit_bias": {"32": 20}}
    assert len(set(text(**favoured))) == 1 < len(set(text(**favoured, frequency_penalty=2)))


def test_the_end_of_turn_token_ends_the_answer_unless_ignored(tiny):
    ended, ignored = (tiny.chat(logit_bias={END_OF_TURN: 100}, ignore_eos=ignore) for ignore in (False, True))
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == ("stop", 1)
    assert (ignored["choices"][0]["finish_reason"], ignored["choices"][0]["message"]["content"]) == ("length", "")


@pytest.mark.parametrize("seed", range(5))
def test_random_bytes_stream_as_whole_characters(tiny, seed):
    fields = {
        "seed": seed,
        "max_tokens": 200,
        "logprobs": True,
        "logit_bias": dict.fromkeys(["269", "270", "271"], -100),
    }
    whole = tiny.chat(**fields)["choices"][0]
    *frames, done, rest = tiny.post(stream=True, **fields).text.split("\n\n")
    choices = [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in frames if frame[0] != ":"]
    raw = b"".join(bytes(score["bytes"]) for score in whole["logprobs"]["content"])
    assert (done, rest) == ("data: [DONE]", "")
    assert "".join(choice["delta"].get("content", "") for choice in choices) == whole["message"]["content"]
    assert whole["message"]["content"] == raw.decode(errors="replace")
    assert [s for c in choices if c["logprobs"] for s in c["logprobs"]["content"]] == whole["logprobs"]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_generation(smollm2, stream):
    earlier = smollm2.http.get("/v1/usage").json()["requests"]
    with smollm2.raw_post(KEY, messages=user("Hi"), ignore_eos=True, stream=stream):
        smollm2.chat()
    abandoned = eventually(
        lambda: [
            one
            for one in smollm2.http.get("/v1/usage").json()["requests"]
            if one["outcome"] == "abandoned" and one not in earlier
        ]
    )
    assert abandoned[0]["completion_tokens"] < 1000


def test_prompts_and_keys_are_never_logged(tiny):
    tiny.chat(messages=user("a-secret-prompt"))
    tiny.post(max_tokens="a-secret-prompt")
    assert "a-secret-prompt" not in tiny.log and KEY not in tiny.log
