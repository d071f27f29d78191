"""The limits of docs/limits.md that no other file tests. Each is refused with its cause."""

import contextlib
import json
import re
import socket
from urllib.parse import urlsplit

import pytest
from formats import FORMATS, Chat, say, tool
from harness import KEY, user

COUNTING = ["/v1/tokenize", "/v1/responses/input_tokens", "/v1/messages/count_tokens"]
MIB = 2**20


def nested(depth, inner=0):
    return json.loads("[" * depth + json.dumps(inner) + "]" * depth)


def tools(count):
    return [tool(f"t{number}") for number in range(count)]


def indented():
    """Small as it is sent, and large once a template has indented it."""
    return [{**tool("a"), "parameters": {"examples": nested(100, [0] * 50_000)}}]


TOO_LONG = r"^prompt is too long: \d+ tokens > 65535 maximum, .* The limit on those is "
PAST = {
    "nesting": (lambda api: api.body("Hi") | {"a": nested(120)}, "nested more than 120 levels"),
    "messages": (lambda api: api.body(user("") * 32_769), "32769 messages, and the limit is 32768"),
    "text": (lambda api: api.body("a" * (4 * MIB + 1)), TOO_LONG + "4194304"),
    "text in parts": (lambda api: api.body(user([api.text("a" * 1025)] * 4096)), TOO_LONG + "4194304"),
    "text in tools": (lambda api: api.body("Hi", tools=indented(), choice="none"), TOO_LONG + "16777216"),
    "tools": (lambda api: api.body("Hi", tools=tools(1025), choice="t0"), "1025 tools, and the limit is 1024"),
    "tool name": (lambda api: api.body("Hi", tools=[tool("a" * 257)]), "1 to 256 bytes"),
    "stop strings": (lambda api: api.body("Hi", stop=["a"] * 65), "65 stop strings, and the limit is 64"),
    "stop string": (lambda api: api.body("Hi", stop=["a" * 1025]), "1025 bytes in a stop string"),
    "biases": (lambda api: api.body("Hi") | {"logit_bias": dict.fromkeys(range(16_385), 1)}, "limit is 16384"),
    "schema": (lambda api: api.body("Hi", schema={"description": "a" * MIB}), "the schema is over 1048576 bytes"),
    "attachments": (lambda api: api.body(user([api.file(b"a")] * 257)), "257 images and files, and the limit is 256"),
    "files' text": (lambda api: api.body(user([api.file(b"a" * MIB)] * 4)), "more than 4 MiB of text"),
    "quotation": (lambda api: api.body("Hi") | {"model": "a" * MIB}, "^unknown model: a{4081}$"),
}


@pytest.mark.parametrize("case", PAST)
def test_a_request_past_a_limit_is_neither_run_nor_counted(scripted, case):
    make, cause = PAST[case]
    for format, counting in zip(FORMATS, COUNTING, strict=True):
        body = json.dumps(make(format(scripted)))
        for path in format.path, counting:
            response = scripted.http.post(path, content=body)
            error = response.json()["error"]
            assert response.status_code == 400 and re.search(cause, error["message"]), (path, error)
            assert (error.get("code") == "context_length_exceeded") == cause.startswith(TOO_LONG)


def test_a_request_at_the_limits_is_taken(scripted):
    body = Chat(scripted).body(user("") * 32_768, tools=tools(1024), choice="t0", stop=["a" * 1024] * 64)
    assert scripted.http.post("/v1/tokenize", json=body | {"a": nested(119)}).json()["count"] > 32_768


def test_reasoning_that_the_template_drops_is_not_held_against_a_prompt(scripted):
    turn = {"role": "assistant", "content": "Yes.", "reasoning_content": "a" * 5 * MIB}
    assert scripted.text(model="plain", messages=[*user("Hi"), turn, *user(say("Fine."))]) == "Fine."


def test_large_requests_have_a_share_of_memory_until_they_end(scripted):
    body = {"messages": user(say("Hi")), "stream": True, "ignore_eos": True, "max_tokens": 60_000}
    large = {"method": "POST", "url": Chat.path, "content": json.dumps(body | {"padding": [0] * 499_000})}
    with contextlib.ExitStack() as streams:
        replies = [streams.enter_context(scripted.http.stream(**large)) for _ in range(11)]
        assert [reply.status_code for reply in replies] == [200] * 10 + [503]
        assert b"too many large requests" in replies[-1].read()
        assert scripted.customer("another").ask(padding=[0] * 499_000).status_code == 200


def test_large_headers_and_a_stalled_body_are_refused(tiny):
    assert tiny.http.get("/health", headers={"a": "a" * 60_000}).status_code == 200
    assert tiny.http.get("/health", headers={"a": "a" * 66_000}).status_code == 431
    assert tiny.http.get("/health", headers={f"a{number}": "a" for number in range(100)}).status_code == 431
    with socket.create_connection(("127.0.0.1", urlsplit(tiny.url).port), timeout=120) as connection:
        head = f"POST {Chat.path} HTTP/1.1\r\nx-api-key: {KEY}\r\nContent-Length: {2 * MIB}\r\n\r\n"
        connection.sendall(head.encode() + b" " * MIB)
        reply = connection.makefile().read()
    assert reply.startswith("HTTP/1.1 408") and "stalled for 5s" in reply
