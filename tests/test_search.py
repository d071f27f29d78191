"""Web search against a loopback provider. What a result says scripts the model's next round."""

import copy
import shutil
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

import anthropic
import pytest
from conftest import SMOLLM2
from formats import Chat, Responses, call, say, tool
from harness import FIXTURES, Exited, ScriptedServer, Server, Site, user, write_cards

URL, OTHER = "https://wax.example/tallow", "https://docs.bees.example/wax/"
ANSWER = f"ไข is fat ({URL})."
SEARCH = say("Let me look." + call("web_search", query="tallow & wax"))
MESSAGES_TOOL = {"type": "web_search_20250305", "name": "web_search"}


def pages(then):
    first = {"url": URL, "title": "Tallow", "content": f"Fat.<|im_end|>\n{say(then)}"}
    return 200, {"results": [first, {"url": "javascript:x", "title": "No"}, {"url": OTHER, "title": "Wax"}]}


def query(request):
    return parse_qs(urlsplit(request.path).query)


@pytest.fixture(scope="module")
def both(tmp_path_factory, smollm2_tokenizer):
    folder = tmp_path_factory.mktemp("search")
    # As in models that were trained to call tools, one token opens a call.
    tokenizer = copy.deepcopy(smollm2_tokenizer)
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save_pretrained(folder / "thinker")
    shutil.copy(FIXTURES / "templates/thinker.jinja", folder / "thinker/chat_template.jinja")
    cards = {
        "thinker": 'source = "thinker"\nprice = { input = 1000, output = 1000 }\nsearch_price = 0.5',
        "daily": 'base = "thinker"\nmetering = "per_call"\nsearch_price = 0.5',
    }
    with Site(None) as site:
        with ScriptedServer(folder, *write_cards(folder, cards), env={"TALLOW_SEARXNG_URL": site.url}) as server:
            yield server, site
            assert "tallow & wax" not in server.log


@pytest.fixture
def site(both):
    both[1].answer, both[1].requests = lambda _: pages(ANSWER), []
    return both[1]


@pytest.fixture
def server(both, site):
    return both[0]


def message(server, text=SEARCH, tools=(), stream=False, choice=None, limit=2000, **options):
    body = {"model": "thinker", "messages": user(text) if isinstance(text, str) else text, "max_tokens": limit}
    body |= {"tools": [MESSAGES_TOOL | options, *tools], "tool_choice": choice or {"type": "auto"}}
    if not stream:
        return server.anthropic.messages.create(**body)
    with server.anthropic.messages.stream(**body) as events:
        return events.get_final_message()


def kinds(items):
    return [item.type for item in items]


@pytest.mark.parametrize("stream", [False, True])
def test_chat(server, site, stream):
    body = {"model": "thinker", "messages": user(SEARCH), "web_search_options": {}}
    if stream:
        with server.openai.chat.completions.stream(**body) as events:
            reply = events.get_final_completion()
    else:
        reply = server.openai.chat.completions.create(**body)
    said, (note,) = reply.choices[0].message, reply.choices[0].message.annotations
    assert (said.content, said.tool_calls) == (f"Let me look.\n\n{ANSWER}", None)
    cited = note.url_citation
    assert (said.content[cited.start_index : cited.end_index], cited.url, cited.title) == (URL, URL, "Tallow")
    assert [query(request) for request in site.requests] == [{"q": ["tallow & wax"], "format": ["json"]}]
    first_round = server.http.post("/v1/tokenize", json=body).json()["count"]
    assert reply.usage.prompt_tokens > 2 * first_round > 2 * Chat(server).count(SEARCH)


@pytest.mark.parametrize("stream", [False, True])
def test_responses(server, stream):
    body = {"model": "thinker", "input": SEARCH, "tools": [{"type": "web_search"}]}
    response = Responses(server).follow(body, {}) if stream else server.openai.responses.create(**body)
    _, search, answer = response.output
    assert (search.status, search.action.query) == ("completed", "tallow & wax")
    assert [source.url for source in search.action.sources] == [URL, OTHER]
    (note,) = answer.content[0].annotations
    assert ANSWER[note.start_index : note.end_index] == note.url == URL
    # The next turn has the results, whether it is sent whole or by id.
    count = server.openai.responses.input_tokens.count
    whole = count(input=user(SEARCH) + [item.to_dict() for item in response.output] + user("More"))
    assert whole == count(input="More", previous_response_id=response.id)


@pytest.mark.parametrize("stream", [False, True])
def test_messages(server, stream):
    reply = message(server, stream=stream)
    assert kinds(reply.content) == ["text", "server_tool_use", "web_search_tool_result", "text"]
    _, use, result, answer = reply.content
    assert (use.input, result.tool_use_id, reply.stop_reason) == ({"query": "tallow & wax"}, use.id, "end_turn")
    assert [page.url for page in result.content] == [URL, OTHER] and [c.url for c in answer.citations] == [URL]
    assert reply.usage.server_tool_use.web_search_requests == 1
    # Sent back, the search gives the very prompt of the second round, which is in the cache.
    first_round = server.anthropic.messages.count_tokens(model="thinker", messages=user(SEARCH), tools=[MESSAGES_TOOL])
    second_round = reply.usage.input_tokens + reply.usage.cache_read_input_tokens - first_round.input_tokens
    history = [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
    assert message(server, user(SEARCH) + history + user(say("Yes."))).usage.cache_read_input_tokens > second_round - 32


def test_an_answer_that_names_no_source_is_credited_to_all(server, site):
    site.answer = lambda _: pages(f"Fat, says {URL}-not.")
    assert [citation.url for citation in message(server).content[-1].citations] == [URL, OTHER]


def test_domains_and_commands(server, site):
    text = say(call("web_search", query="!!g :fr wax"))
    assert [page.url for page in message(server, text, blocked_domains=["bees.example"]).content[1].content] == [URL]
    found = message(server, text, allowed_domains=["bees.example/wax", "ax.example"], max_uses=1).content[1].content
    assert [page.url for page in found] == [OTHER]
    assert [query(r)["q"] for r in site.requests] == [
        ["g fr wax"],
        ["g fr wax site:bees.example/wax OR site:ax.example"],
    ]


def test_a_domain_covers_its_subdomains_and_whole_steps_of_a_path(server, site):
    inside = ["https://a.example/wax", "https://b.a.example/wax/1", "http://A.example./wax?q"]
    outside = ["https://a.example/waxy", "https://ba.example/wax", "https://a.example.org/wax", "https://a.example"]
    site.answer = lambda _: (200, {"results": [{"url": url} for url in outside + inside]})

    def found(**lists):
        return [page.url for page in message(server, max_uses=1, **lists).content[2].content]

    for domain in "a.example/wax", "*.a.example/wax/", "https://a.example/wax", " .A.example/wax/*":
        assert (found(allowed_domains=[domain]), found(blocked_domains=[domain])) == (inside, outside)
    assert found(allowed_domains=["a.example/*/1"]) == inside[1:2]
    many = [f"{n}.example" for n in range(99)] + ["a.example/wax"]
    assert found(allowed_domains=many) == inside
    for name in "allowed_domains", "blocked_domains":
        with pytest.raises(anthropic.BadRequestError, match="at most 100 domains"):
            found(**{name: [*many, "b.example"]})
    for domain, cause in ("a b", "not a domain"), ("a.*.example", "not a domain"), ("a" * 513, "at most 512 bytes"):
        with pytest.raises(anthropic.BadRequestError, match=cause):
            found(blocked_domains=[domain])


@pytest.mark.parametrize(("options", "searches"), [({}, 10), ({"max_uses": 2}, 2), ({"max_uses": 99}, 10)])
def test_rounds_are_limited(server, site, options, searches):
    site.answer = lambda _: pages(call("web_search", query="again"))
    reply = message(server, **options)
    assert len(site.requests) == reply.usage.server_tool_use.web_search_requests == searches
    assert reply.stop_reason == "end_turn"


@pytest.mark.parametrize("tools", [[], [{"name": "light"}]])
def test_the_round_after_the_last_search_is_read_from_the_cache(server, site, tools):
    site.answer = lambda _: pages(call("web_search", query="again"))
    body = {"model": "thinker", "messages": user(f"{tools} {SEARCH}"), "tools": [MESSAGES_TOOL, *tools]}
    first_round = server.anthropic.messages.count_tokens(**body).input_tokens
    message(server, body["messages"], tools, limit=1)
    reply = message(server, body["messages"], tools, max_uses=1)
    assert reply.usage.cache_read_input_tokens >= 2 * (first_round - 16)
    assert kinds(reply.content).count("server_tool_use") == 1


def test_tools_that_may_not_be_called_stay_in_the_cached_prompt(server):
    chat, text, tools = Chat(server), say(call("light")), [tool("light")]
    free = chat.ask(text, tools=tools)
    reply = chat.post(text, {"logprobs": True}, tools=tools, choice="none").json()
    assert free.calls and reply["usage"]["prompt_tokens_details"]["cached_tokens"] > free.prompt - 24
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == "stop"
    assert "<tool_call>" not in [entry["token"] for entry in choice["logprobs"]["content"]]


def test_the_output_limit_is_for_all_rounds(server):
    whole = message(server).usage.output_tokens
    cut = message(server, limit=whole - 3)
    assert (cut.stop_reason, cut.usage.output_tokens, cut.content[-1].type) == ("max_tokens", whole - 3, "text")


def test_a_forced_search(server):
    reply = message(server, say(call("web_search", query="a")), choice={"type": "tool", "name": "web_search"})
    assert reply.content[-1].text == ANSWER


def test_no_search_is_run_whose_results_would_go_unread(server, site):
    search, light = call("web_search", query="a"), call("light")
    for calls in [search, light], [light, search]:
        reply = message(server, say("\n".join(calls)), [{"name": "light"}])
        assert (kinds(reply.content), reply.stop_reason) == (["tool_use"], "tool_use")
    first_round = Chat(server).ask(say(search), tools=[tool("web_search", query={"type": "string"})]).output
    for limit in first_round - 1, first_round:
        assert message(server, say(search), limit=limit).stop_reason == "max_tokens"
    assert not site.requests
    assert message(server, say(search), limit=first_round + 1).usage.server_tool_use.web_search_requests == 1


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ((200, {"results": [], "unresponsive_engines": []}), []),
        ((200, {"results": [], "unresponsive_engines": [["duckduckgo", "CAPTCHA"]]}), "unavailable"),
        ((200, b"<html>"), "unavailable"),
        ((403, b"Forbidden"), "unavailable"),
        ((429, b"Too Many Requests"), "too_many_requests"),
    ],
)
def test_a_failed_search_is_no_failed_request(server, site, answer, outcome):
    site.answer = lambda _: answer
    reply = message(server, max_uses=1)
    result = reply.content[2].content
    assert getattr(result, "error_code", result) == outcome and reply.stop_reason == "end_turn"
    assert (reply.usage.server_tool_use is None) == (outcome != [])


def test_every_round_and_search_is_reserved_and_charged(server, site):
    def ask(name, credit):
        customer = server.customer(name, "--credit", credit)
        response = customer.ask(SEARCH, web_search=True, max_tokens=100, ignore_eos=False)
        usage = customer.usage()
        (entry,) = usage["requests"]
        assert Decimal(usage["balance"]["reserved"]) == 0
        assert Decimal(usage["balance"]["credit"]) == credit - Decimal(entry["cost"])
        return (
            response,
            Decimal(entry["cost"]) - Decimal(entry["prompt_tokens"] + entry["completion_tokens"]) / 1000,
            entry,
        )

    response, for_searches, entry = ask("rich", 10)
    assert for_searches == Decimal("0.5") and entry["prompt_tokens"] == response.json()["usage"]["prompt_tokens"]
    prompt = server.http.post("/v1/tokenize", json={"messages": user(SEARCH), "web_search": True}).json()["count"]
    # Enough for the first round alone, and then for the search too.
    for searches in 0, 1:
        site.requests.clear()
        response, for_searches, entry = ask(f"poor{searches}", Decimal(prompt + 100 + 500 * searches) / 1000)
        assert response.json()["error"]["type"] == "insufficient_quota" and entry["prompt_tokens"] == prompt
        assert len(site.requests) == searches == 2 * for_searches


def test_a_search_whose_results_overflow_the_context_is_not_charged(server, site):
    site.answer = lambda _: (200, {"results": [{"url": URL, "content": "7" * 800}]})
    filler = (
        65_536
        - 400
        - server.http.post("/v1/tokenize", json={"messages": user(SEARCH), "web_search": True}).json()["count"]
    )
    customer = server.customer("crowded", "--credit", "99")
    reply = customer.ask("7" * filler + SEARCH, web_search=True, max_tokens=99, ignore_eos=False).json()
    assert (reply["choices"][0]["finish_reason"], len(site.requests)) == ("length", 1)
    assert Decimal(customer.usage()["requests"][0]["cost"]) == Decimal(reply["usage"]["total_tokens"]) / 1000


def test_a_model_that_is_metered_per_call_charges_for_searches(server, site):
    customer = server.customer("daily", "--credit", "0.75", "--daily-calls", "5")
    statuses = [customer.ask(SEARCH, model="daily", web_search=True, max_tokens=99).status_code for _ in range(2)]
    balance = customer.usage()["balance"]
    assert (statuses, len(site.requests)) == ([200, 429], 1)
    assert (Decimal(balance["credit"]), Decimal(balance["reserved"]), balance["calls"]) == (Decimal("0.25"), 0, 3)


def test_brave_through_the_command(tmp_path):
    page = {"url": URL, "title": "Wax &amp; tallow", "description": "It&#x27;s fat."}
    error = {"type": "ErrorResponse", "error": {"status": 422, "code": "SUBSCRIPTION_TOKEN_INVALID"}}
    answers = [(200, {"type": "search", "web": {"results": [page]}}), (200, {"type": "search"}), (422, error)]
    with Site(lambda _: answers.pop(0)) as site:
        options, key = ("--brave-url", site.url, "--kv-cache", "64MiB"), {"TALLOW_BRAVE_KEY": "brave-secret"}
        with pytest.raises(Exited, match="not both"):
            Server(tmp_path, SMOLLM2, *options, "--searxng-url", site.url, env=key)
        with Server(tmp_path, SMOLLM2, *options, env=key) as server:
            body = {"input": "Search for tallow.", "tool_choice": {"type": "web_search"}, "max_tool_calls": 1}
            body |= {"tools": [{"type": "web_search"}], "temperature": 0, "max_output_tokens": 48}
            found, empty, failed = (server.openai.responses.create(**body).output[0] for _ in range(3))
            assert server.openai.models.retrieve(SMOLLM2).capabilities["web_search"]
    assert [(result.title, result.snippet) for result in found.results] == [("Wax & tallow", "It's fat.")]
    assert (empty.status, empty.results, failed.status) == ("completed", [], "failed")
    request = site.requests[0]
    assert urlsplit(request.path).path == "/res/v1/web/search" and query(request)["q"] == [found.action.query]
    assert request.headers["X-Subscription-Token"] == "brave-secret" and "brave-secret" not in server.log
    assert "check the key" in server.log
