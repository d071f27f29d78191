"""Requests in the shapes that coding agents send, and what only Responses or Messages has."""

import json
import subprocess
from pathlib import Path

import openai
import pytest
from formats import Messages, call, say, tool
from harness import KEY, user

RULES = "Follow the project's conventions, and explain each change. " * 400
SHELL = {"type": "function", **tool("shell", command={"type": "string"}), "strict": False}
PATCH = 'start: "*** Begin" LF line+ "*** End"\nline: /[+-].*/ LF\n%import common.LF'


def respond(server, input, **fields):
    return server.openai.responses.create(model="thinker", input=input, **fields)


def test_namespaced_tools_are_called_and_hosted_ones_skipped(scripted):
    tools = [
        SHELL,
        {
            "type": "namespace",
            "name": "agents",
            "description": "Helpers",
            "tools": [{"type": "function", "name": "wait"}],
        },
        {"type": "web_search", "external_web_access": False},
        {"type": "something_new"},
    ]
    items = [{"role": "developer", "content": [{"type": "input_text", "text": RULES}]}, *user(say(call("agents.wait")))]
    for fields in {"tools": tools}, {}:
        head = [] if fields else [{"type": "additional_tools", "role": "developer", "tools": tools}]
        [made] = respond(scripted, head + items, store=False, **fields).output
        assert (made.type, made.namespace, made.name, made.arguments) == ("function_call", "agents", "wait", "{}")
        result = {
            "type": "function_call_output",
            "call_id": made.call_id,
            "output": [{"type": "input_text", "text": say("OK")}],
        }
        second = respond(scripted, [*head, *items, made.to_dict(), result], **fields)
        assert (
            second.output_text == "OK"
            and second.usage.input_tokens_details.cached_tokens > 0.95 * second.usage.input_tokens
        )


@pytest.mark.parametrize(
    "form, written, text",
    [
        ({"type": "text"}, '{"input": "a\\n b"}}\n</tool_call>', "a\n b"),
        (
            {"type": "grammar", "syntax": "lark", "definition": PATCH},
            '*** Begin\n+"a"\n*** End',
            '*** Begin\n+"a"\n*** End',
        ),
        ({"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"}, "12345", "123"),
    ],
)
def test_custom_tools_take_text(scripted, form, written, text):
    script, tools = (
        say('<tool_call>\n{"name": "patch", "arguments": ' + written),
        [{"type": "custom", "name": "patch", "format": form}],
    )
    events = list(respond(scripted, script, tools=tools, stream=True))
    [made] = events[-1].response.output
    assert (made.type, made.name, made.input) == ("custom_tool_call", "patch", text)
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [text]
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": say("OK")}
    assert respond(scripted, [*user(script), made.to_dict(), result], tools=tools).output_text == "OK"

    nested = {"type": "grammar", "grammar": form} if "syntax" in form else form
    custom = {"type": "custom", "custom": {"name": "patch", "format": nested}}
    reply = scripted.openai.chat.completions.create(model="thinker", messages=user(script), tools=[custom])
    assert reply.choices[0].message.tool_calls[0].custom.input == text


def test_a_tool_search_loads_deferred_tools(scripted):
    search = {
        "type": "tool_search",
        "execution": "client",
        "parameters": tool("_", query={"type": "string"})["parameters"],
    }
    tools = [search, {**SHELL, "defer_loading": True}]
    first = respond(scripted, say(call("tool_search", query="shell")), tools=tools)
    [made] = first.output
    assert (made.type, made.arguments) == ("tool_search_call", {"query": "shell"})
    assert (
        first.usage.input_tokens
        == respond(scripted, say(call("tool_search", query="shell")), tools=tools[:1]).usage.input_tokens
    )
    found = {"type": "tool_search_output", "call_id": made.call_id, "tools": tools[1:]}
    second = respond(
        scripted, [found, *user(say(call("shell", command="ls")))], tools=tools, previous_response_id=first.id
    )
    assert second.output[0].name == "shell"


def test_previous_response_id_carries_the_conversation_but_not_the_instructions(scripted):
    question = user(say("<think>Hm</think>One."))
    first = respond(scripted, question, instructions="Old rules, which are long")
    chained = respond(scripted, say("Two."), previous_response_id=first.id, instructions="New", store=False)
    whole = respond(
        scripted, [*question, *(item.to_dict() for item in first.output), *user(say("Two."))], instructions="New"
    )
    counted = scripted.openai.responses.input_tokens.count(
        input=say("Two."), previous_response_id=first.id, instructions="New"
    )
    assert chained.usage.input_tokens == whole.usage.input_tokens == counted.input_tokens
    for id in chained.id, "resp_none":
        with pytest.raises(openai.BadRequestError, match=f"`{id}` was not found"):
            respond(scripted, "Hi", previous_response_id=id)


def test_the_rarer_forms_in_openais_types_are_honoured_or_refused(scripted):
    count, thinks = scripted.openai.responses.input_tokens.count, user(say("<think>Hm</think>One."))
    first = respond(scripted, [*thinks, {"type": "function_call_output", "output": "No id"}], max_tool_calls=3)
    assert (first.output[0].type, first.max_tool_calls) == ("reasoning", 3)
    assert count(previous_response_id=first.id).input_tokens > first.usage.input_tokens
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert [item.type for item in respond(scripted, [update, *thinks]).output] == ["message"]
    note = {"type": "custom", "name": "note"}
    assert respond(scripted, "Hi", tools=[note], tool_choice=note, max_output_tokens=1).tool_choice.to_dict() == note
    for cause, fields in [
        ("keeps no `conversation`", {"input": "Hi", "conversation": "conv_1"}),
        ("or `prompt`", {"input": "Hi", "prompt": {"id": "pmpt_1"}}),
        ("is an item_reference", {"input": [{"id": "msg_1"}]}),
        ("updates `text` or `tools`", {"input": [{**update, "tools": {"replace": []}}, *thinks]}),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            respond(scripted, **fields)
    assert "send them as `tools`" in scripted.post(functions=[tool("old")]).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_of_zero_warms_the_cache_in_messages(scripted, stream):
    api, options = Messages(scripted, stream), {"system": f"Warm {stream}. " * 20}
    warming = api.ask(say("Hi"), limit=0, **options)
    assert (warming.history[0]["content"], warming.finish) == ([], "cut")
    assert api.ask(say("Hi"), **options).cached >= warming.prompt - 16 > warming.cached


def test_reasoning_comes_back_from_its_encrypted_content_alone(scripted):
    thought = respond(scripted, say("<think>A long thought</think>A"), include=["reasoning.encrypted_content"]).output[
        0
    ]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    counts = [
        scripted.openai.responses.input_tokens.count(
            input=[*user("Q"), item, {"role": "assistant", "content": "A"}]
        ).input_tokens
        for item in (thought.to_dict(), sealed, {**sealed, "encrypted_content": "foreign"})
    ]
    assert counts[0] == counts[1] > counts[2]


def test_responses_give_logprobs(scripted):
    response = respond(
        scripted, say("<think>Hm</think>\n\nOne two"), include=["message.output_text.logprobs"], top_logprobs=2
    )
    assert [(score.token, len(score.top_logprobs)) for score in response.output[1].content[0].logprobs] == [
        ("One", 2),
        (" two", 2),
    ]


def test_claude_codes_cache_breakers_break_nothing(scripted):
    def send(version, messages, tools):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version={version};"},
            {"type": "text", "text": RULES},
        ]
        fields = {
            "thinking": {"type": "adaptive", "display": "novel"},
            "context_management": {"edits": []},
            "safeguards": {},
        }
        body = {"model": "claude-haiku", "max_tokens": 128_000, "system": system, "messages": messages, "tools": tools}
        return scripted.http.post("/v1/messages?beta=true", json={**body, **fields}).json()

    search, read = ({"name": name, "input_schema": {"type": "object", "properties": {}}} for name in ("Search", "Read"))
    found = {
        "name": "Fetch",
        "defer_loading": True,
        "input_schema": {"properties": {"u": {"type": "string", "maxLength": 524288}}},
    }
    ask, reminder = say(call("Search")), {"role": "system", "content": "Tokens left: 99"}
    first = send(
        1, [*user([{"type": "text", "text": ask, "cache_control": {"type": "ephemeral"}}]), reminder], [search, read]
    )
    result = {
        "type": "tool_result",
        "tool_use_id": first["content"][0]["id"],
        "content": [{"type": "tool_reference", "tool_name": "Fetch"}],
    }
    later = [
        {"role": "assistant", "content": first["content"]},
        *user([result]),
        {"role": "system", "content": say(call("Fetch", u="x"))},
    ]
    second = send(2, [*user(ask), reminder, *later], [search, found, read])
    assert (second["content"][0]["name"], second["content"][0]["input"]) == ("Fetch", {"u": "x"})
    assert (
        second["usage"]["cache_read_input_tokens"]
        > first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"] - 16
    )


def test_a_search_that_is_the_only_tool_or_forced_is_refused(scripted):
    anthropic_search = {"type": "web_search_20250305", "name": "web_search"}
    for path, fields in [
        ("messages", {"tools": [anthropic_search]}),
        (
            "messages",
            {"tools": [anthropic_search, {"name": "a"}], "tool_choice": {"type": "tool", "name": "web_search"}},
        ),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("responses", {"tools": [{"type": "web_search"}, SHELL], "tool_choice": {"type": "web_search"}}),
        ("chat/completions", {"web_search_options": {}}),
    ]:
        response = scripted.http.post(f"/v1/{path}", json={"messages": user("Hi"), "input": "Hi", **fields})
        assert response.status_code == 400 and "web search" in response.text


def test_messages_continue_a_turn_name_their_stop_and_take_a_budget(scripted):
    def create(messages, **fields):
        return scripted.anthropic.messages.create(model="thinker", max_tokens=200, messages=messages, **fields)

    message = create(
        [*user(say("It is: Paris, of course")), {"role": "assistant", "content": "It is: "}], stop_sequences=[","]
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Paris", "stop_sequence", ",")
    script = say(f"<think>{' '.join(map(str, range(300)))}\n</think>Done")
    for asked, allowed in (30, 30), (5000, 150):
        reply = Messages(scripted).ask(
            script, limit=200, extra={"thinking": {"type": "enabled", "budget_tokens": asked}}
        )
        assert reply.text == "Done" and abs(reply.thought - allowed) <= 4


def test_the_javascript_sdk(scripted, node_modules):
    script = (Path(__file__).parent / "javascript/client.mjs").read_text()
    command = [
        "node",
        "--input-type=module",
        "--eval",
        script,
        scripted.url,
        KEY,
        say("<think>Hm</think>Hi\n" + call("shell", command="ls")),
    ]
    heard = json.loads(subprocess.check_output(command, cwd=node_modules.parent))
    assert heard == [["Hi", "shell", {"command": "ls"}]] * 4 + [["thinker", "plain", "objects", "prose", "house"], 401]
