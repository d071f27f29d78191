"""A real model that thinks and calls tools. It is a 6 GB download and takes minutes, so it runs only when asked."""

import os

import pytest
from formats import FORMATS
from harness import Server, Site, user

pytestmark = pytest.mark.skipif("TALLOW_TEST_SMOLLM3" not in os.environ, reason="set TALLOW_TEST_SMOLLM3 to run it")

WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("smollm3"), "smollm3-3b") as server:
        yield server


@pytest.fixture(params=FORMATS)
def api(request, server):
    return request.param(server, stream=True, model="smollm3-3b")


def test_a_reasoned_answer(api):
    reply = api.ask("What is 17 + 26?", limit=512, effort="low", stop=["\n\n"], extra={"seed": 7, "temperature": 0.6})
    assert reply.reasoning and 0 < reply.thought <= 128 + 3 and reply.text and "\n\n" not in reply.text


def test_a_tool_round_trip(api):
    """With thinking on, this model tends to repeat its call: its template shows a result as a user's message."""
    messages, options = (
        user("What is the weather in Lisbon right now?"),
        {"tools": [WEATHER], "limit": 256, "effort": "none"},
    )
    first = api.ask(messages, **options)
    assert (first.calls, first.finish) == ([("get_weather", {"city": "Lisbon"})], "calls")
    second = api.ask(messages + first.history + api.results([(first.ids[0], "Sunny, 23 degrees")]), **options)
    assert "23" in second.text and second.cached >= first.prompt - 16


def test_a_model_that_may_not_call_its_tool_answers_in_words(api):
    question, options = "What is the weather in Porto right now?", {"tools": [WEATHER], "limit": 48, "effort": "none"}
    free, barred = api.ask(question, **options), api.ask(question, choice="none", **options)
    assert free.calls and barred.cached >= free.prompt - 32
    assert barred.text and not any(markup in barred.text for markup in ["tool_call", '"arguments"']), barred.text


def test_a_search_round_trip(tmp_path):
    page = {"url": "https://news.example/regatta", "title": "Regatta results", "content": "The Blue Heron won."}
    question = "Search the web: which boat won yesterday's Lisbon regatta?"
    with Site(lambda _: (200, {"results": [page]})) as site:
        with Server(tmp_path, "smollm3-3b", "--searxng-url", site.url) as server:
            common = {"model": "smollm3-3b", "extra_body": {"temperature": 0}}
            response = server.openai.responses.create(
                input=question, tools=[{"type": "web_search"}], reasoning={"effort": "none"}, **common
            )
            tools = [{"type": "web_search_20250305", "name": "web_search"}]
            with server.anthropic.messages.stream(
                messages=user(question), tools=tools, thinking={"type": "disabled"}, max_tokens=400, **common
            ) as stream:
                message = stream.get_final_message()
    assert "regatta" in response.output[0].action.query.lower() and "Blue Heron" in response.output_text
    assert response.output[-1].content[0].annotations[0].url == page["url"]
    assert message.content[-1].text == response.output_text and message.content[-1].citations[0].url == page["url"]
