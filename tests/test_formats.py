"""What all three formats do alike, streamed and not, on a scripted model."""

import json
import re

import anthropic
import httpx
import openai
import pytest
from formats import FORMATS, Chat, Messages, Responses, call, say, tool
from harness import user

WRITE = tool("write", path={"type": "string"}, text={"type": "string"})
TOOLS = [WRITE, tool("ping")]
ESSAY = "<think>\n" + " ".join(f"step {n}" for n in range(400)) + "\n</think>\n\nDone."
PAUSE, BREAK_DOWN = "\x01", "\x02"


def test_reasoning_is_kept_apart_and_stop_strings_spare_it(api):
    reply = api.ask(say("<think>\nOne.\n\nTwo.\n</think>\n\nสวัสดี 😀\n\nMore."), stop=["\n\n"])
    assert (reply.reasoning, reply.text, reply.finish) == ("One.\n\nTwo.", "สวัสดี 😀", "end")
    assert 0 < reply.thought < reply.output
    plain = api.ask(say("Just this."))
    assert (plain.reasoning, plain.text, plain.thought) == (None, "Just this.", 0)


@pytest.mark.parametrize("effort, share", [("low", 50), ("medium", 100), ("high", 150), (None, 150)])
def test_a_budget_leaves_room_for_the_answer(api, effort, share):
    reply = api.ask(say(ESSAY), effort=effort, limit=200)
    assert (reply.text, reply.finish) == ("Done.", "end") and share - 4 <= reply.thought <= share + 4


def test_thinking_can_be_turned_off(api):
    reply = api.ask(say(ESSAY), effort="none")
    assert (reply.reasoning, reply.text, reply.thought) == (None, "Done.", 0)


@pytest.mark.parametrize("model", ["thinker", "plain"])
def test_a_round_trip_with_parallel_calls(api, model):
    """The template of `plain` knows no tools."""
    api.model, files = model, [{"path": "a", "text": "    x\n"}, {"path": "b", "text": '"<|im_end|>" ไทย'}]
    messages = user(say("On it.\n" + "\n".join(call("write", **file) for file in files)))
    first = api.ask(messages, tools=TOOLS, system="Be good. " * 300)
    assert (first.text, first.calls, first.finish) == ("On it.", [("write", file) for file in files], "calls")
    prefix = "toolu" if isinstance(api, Messages) else "call"
    assert len(set(first.ids)) == 2 and all(re.fullmatch(prefix + "_[0-9a-f]{32}", id) for id in first.ids)

    messages += first.history + api.results(zip(first.ids, ["ok", say("Both.")], strict=True))
    second = api.ask(messages, tools=TOOLS, system="Be good. " * 300)
    assert (second.text, second.finish) == ("Both.", "end")
    assert second.cached >= first.prompt - 16
    assert api.count(messages, tools=TOOLS, system="Be good. " * 300) == second.prompt > first.prompt + first.output


def test_every_format_gives_the_same_reply(scripted):
    def converse(api):
        messages = user(say("<think>\nWhy?\n</think>\n\n" + call("ping")))
        first = api.ask(messages, tools=TOOLS, system="Hi")
        messages += first.history + api.results([(first.ids[0], say("Pong."))])
        return first, api.ask(messages, tools=TOOLS, system="Hi")

    first, *others = [converse(format(scripted, stream)) for format in FORMATS for stream in (False, True)]
    assert others == [first] * 5 and (first[0].reasoning, first[1].text) == ("Why?", "Pong.")


def test_tool_choice(api):
    unwilling, eager = say("No."), say(call("ping") + "\n" + call("ping"))
    assert api.ask(unwilling, tools=TOOLS, choice="ping").calls == [("ping", {})]
    assert api.ask(unwilling, tools=TOOLS[1:], choice="required").calls == [("ping", {})]
    # This model has no token for calls that could be banned, so it isn't shown the tools.
    barred = api.ask(eager, tools=TOOLS, choice="none")
    assert (barred.calls, barred.prompt) == ([], api.count(eager))
    assert len(api.ask(eager, tools=TOOLS, extra={"parallel_tool_calls": False}).calls) == 1
    assert api.count("Hi", tools=TOOLS * 2) == api.count("Hi", tools=TOOLS)
    assert api.ask(say(call("pong", a=1)), tools=TOOLS[1:]).calls == [("ping", {})]
    for options in {"tools": TOOLS, "choice": "other"}, {"choice": "required"}, {"tools": [tool('a"b')]}:
        assert api.post("Hi", **options).status_code == 400


def test_a_cut_off_call_is_reported_as_cut_off(api):
    messages = user(say(call("write", path="a", text=" ".join(map(str, range(99))))))
    reply = api.ask(messages, tools=TOOLS, limit=40)
    assert (reply.text, reply.calls, reply.finish, reply.output) == ("", [], "cut", 40)
    assert api.ask(messages + reply.history + user(say("Fine.")), tools=TOOLS).text == "Fine."


@pytest.mark.parametrize(
    "format, sign", [(Chat, ": keep-alive"), (Responses, "event: response.in_progress"), (Messages, "event: ping")]
)
def test_a_silent_stream_is_kept_alive(scripted, format, sign):
    text = format(scripted, stream=True).post(say("Wait" + PAUSE), system="Bulky").text
    assert "Bulky" not in re.search(f"(?s){sign}.*?\n\n", text[text.index('"Wait"') :])[0]


def test_a_failure_under_way_reaches_the_sdk(api):
    with pytest.raises((openai.APIError, anthropic.APIError), match="broke down"):
        api.ask(say("So far" + BREAK_DOWN))
    response = api.post(say("So far" + BREAK_DOWN))
    assert response.status_code == (200 if api.stream else 500)
    assert re.search(f"ERROR.*{response.headers['request-id']}.*broke down", api.server.log)
    assert ("event: response.failed" in response.text) == (api.stream and isinstance(api, Responses))


IMAGE_BY_ID = {"type": "image", "source": {"type": "file", "file_id": "a"}}
REFUSALS = [
    (401, "authentication_error", "invalid API key", {"headers": {"Authorization": "Bearer no"}, "content": "{"}),
    (413, "invalid_request_error", "32 MiB", {"content": b" " * (32 * 2**20 + 1)}),
    (400, "invalid_request_error", "as JSON", {"content": "{"}),
    (400, "invalid_request_error", "500000", {"json": {"a": [0] * 500_000}}),
    (422, "invalid_request_error", "missing field", {"json": {}}),
    (422, "invalid_request_error", "max_tokens: invalid type", {"max_tokens": "100", "model": "none"}),
    (422, "invalid_request_error", "[0]", {"messages": [["user", "Hi"]], "input": [["user", "Hi"]]}),
    (400, "invalid_request_error", "unknown model: none", {"model": "none"}),
    (400, "invalid_request_error", "No user message provided", {"messages": [], "input": []}),
    (400, "invalid_request_error", "temperature must be between 0 and 2", {"temperature": 3}),
    (400, "invalid_request_error", "[0].content[0]", dict.fromkeys(["messages", "input"], user([IMAGE_BY_ID]))),
]


@pytest.mark.parametrize(
    "path", ["chat/completions", "tokenize", "responses", "responses/input_tokens", "messages", "messages/count_tokens"]
)
def test_every_refusal_has_its_formats_shape(scripted, path):
    for status, kind, message, request in REFUSALS:
        if not request.keys() & {"content", "json"}:
            request = {"json": {"messages": user("Hi"), "input": "Hi", **request}}
        response = scripted.http.post(f"/v1/{path}", **request)
        body = response.json()
        assert (response.status_code, body["error"]["type"]) == (status, kind) and message in body["error"]["message"]
        assert body.get("type") == ("error" if "messages" in path else None)
        assert response.headers["request-id"] == response.headers["x-request-id"]
    assert httpx.get(f"{scripted.url}/v1/{path}").json().get("type") == ("error" if "messages" in path else None)


def test_a_prompt_that_cannot_fit_is_refused_and_still_counted(api):
    text = "7" * 70_000
    error = api.post(text).json()["error"]
    assert error["message"] == f"prompt is too long: {api.count(text)} tokens > 65535 maximum"
    assert error["code"] == "context_length_exceeded"


def test_half_an_emoji_becomes_a_replacement_character(scripted):
    def tokens(text):
        return scripted.http.post("/v1/tokenize", content=json.dumps({"messages": user(text)})).json()["tokens"]

    for text in "a\ud83d", "\ude00\ud83d\ud83d\ude00\ude00", "\\\ud83d\\ude00", "\\ud83d\ude00\\\\\\":
        assert tokens(text) == tokens(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    assert tokens("\\ud83d") != tokens("\\ufffd")


def test_one_model_list_suits_both_sdks(scripted):
    ours, theirs = list(scripted.openai.models.list()), list(scripted.anthropic.models.list(limit=1000))
    assert (
        [model.id for model in ours]
        == [model.id for model in theirs]
        == ["thinker", "plain", "objects", "prose", "house"]
    )
    assert scripted.anthropic.models.retrieve("CLAUDE-haiku").capabilities.thinking.supported
    names = "reasoning", "tools", "response_format", "json_schema"
    assert [[model.capabilities[name] for name in names] for model in ours[:4]] == json.loads(
        "[[true, true, true, true], [false, true, true, true], [false, true, true, false], [false, true, false, false]]"
    )
