"""What requests cost, and what happens when the money, the disk or the process gives out."""

import contextlib
import os
import random
import resource
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import pytest
from harness import Customer, Server, eventually, shop, tallow, user

SLOWLY = "--device", "reference"


def money(customer):
    balance = customer.usage()["balance"]
    return balance["allowance"], balance["credit"], balance["reserved"]


@pytest.mark.parametrize("stream", [False, True])
def test_thirty_requests_race_for_a_balance_that_covers_ten(hosted, stream):
    racer = hosted.customer(f"racer-{stream}", "--credit", "0.06", "--daily-allowance", "0.04")
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda _: racer.ask(model="flat", stream=stream), range(30)))
    assert Counter(reply.status_code for reply in replies) == {200: 10, 429: 20}
    assert money(racer) == ("0.00", "0.00", "0.00")
    refusal = next(reply for reply in replies if reply.status_code == 429)
    error = refusal.json()["error"]
    assert (error["type"], error["code"], refusal.headers["x-should-retry"]) == (
        "insufficient_quota",
        "insufficient_quota",
        "false",
    )
    assert error["message"].startswith("Quota exceeded")


def test_the_cost_is_the_reported_usage_at_three_prices_and_the_cache_is_private(hosted):
    first, second = (hosted.customer(name, "--credit", "1") for name in ("first", "second"))
    spent = Decimal()
    for is_cached in False, True:
        reply = first.ask("A long question. " * 9, model="chat")
        usage, entry = reply.json()["usage"], first.usage()["requests"][0]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        cost = ((usage["prompt_tokens"] - cached) * 3 + cached * Decimal("0.3") + 10 * 15) / 10**6
        assert (Decimal(entry["cost"]), cached > 0, entry["model"]) == (cost, is_cached, "chat")
        assert (entry["id"], entry["response_id"]) == (reply.headers["x-request-id"], reply.json()["id"])
        spent += cost
    assert Decimal(money(first)[1]) == 1 - spent == 1 - Decimal(first.get("/v1/usage/daily").json()["data"][0]["cost"])
    assert (
        second.ask("A long question. " * 9, model="chat").json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    )


def test_the_whole_clamped_limit_is_reserved_and_a_refusal_is_free(hosted):
    careful = hosted.customer("careful", "--credit", "2.048")
    assert careful.ask(model="flat", temperature=9).status_code == 400
    broken = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "("}}}
    assert careful.ask(model="flat", response_format=broken).status_code == 400
    assert careful.ask(model="flat", max_tokens=10**6, ignore_eos=False, logit_bias={"271": 100}).status_code == 200
    assert money(careful) == ("0.00", "2.047", "0.00")
    tallow(hosted.folder, "account", "credit", "careful", "-2")
    assert careful.ask(model="flat", max_tokens=48, ignore_eos=False, logit_bias={"271": 100}).status_code == 429
    assert len(careful.usage()["requests"]) == 1


def test_calls_are_metered_by_the_day(hosted):
    coder = hosted.customer("coder", "--daily-calls", "2")
    replies = [coder.ask(model="coder", max_tokens=None) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert replies[0].json()["usage"]["completion_tokens"] == 7
    with contextlib.closing(sqlite3.connect(hosted.folder / "data/ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE days SET day = day - 1 WHERE account = 'coder'")
    assert coder.ask(model="coder").status_code == 200 and coder.usage()["balance"]["calls"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_pays_for_what_was_computed(hosted, stream):
    leaver = hosted.customer(f"leaver-{stream}", "--credit", "100", "--requests-per-minute", "9999")
    with contextlib.ExitStack() as connections:
        for _ in range(20):
            connections.enter_context(
                hosted.raw_post(leaver.key, model="flat", messages=user("Hi"), ignore_eos=True, stream=stream)
            )
        eventually(lambda: Decimal(money(leaver)[2]) > 40)
        leaver.ask(model="flat")
    requests = eventually(lambda: len(requests := leaver.usage()["requests"]) == 21 and requests)
    abandoned = [request for request in requests if request["outcome"] == "abandoned"]
    assert len(abandoned) == 20 and all(10 <= request["completion_tokens"] < 2000 for request in abandoned)
    assert tuple(map(Decimal, money(leaver))) == (
        0,
        100 - Decimal(sum(one["completion_tokens"] for one in requests)) / 1000,
        0,
    )


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_a_503_and_then_passes(tmp_path):
    # Python ignores SIGXFSZ, and the server inherits that: its writes then fail as on a full disk, the log's too.
    with Server(tmp_path, *shop(tmp_path), *SLOWLY, restore_signals=False) as server:
        customer = server.customer("a", "--credit", "100")
        with customer.stream(
            "POST",
            "/v1/chat/completions",
            json={"messages": user("Hi"), "max_tokens": 300, "ignore_eos": True, "stream": True},
        ) as long:
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            last = long.read().decode()[-400:]
        assert "overloaded_error" in last and '"length"' not in last
        assert customer.ask().status_code == 503 and server.post().status_code == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        eventually(lambda: money(customer) == ("0.00", "100.00", "0.00"))
        assert customer.ask().status_code == 200


def test_a_hundred_kills_lose_no_charge_and_repeat_none(tmp_path):
    arguments, received, chance = shop(tmp_path), [], random.Random(7)
    tallow(tmp_path, "account", "create", "a", "--credit", "10000", "--requests-per-minute", "1000000")
    key = tallow(tmp_path, "key", "create", "a")

    def work(customer, stream):
        with contextlib.suppress(httpx.TransportError):
            while True:
                reply = customer.ask(stream=stream)
                assert reply.status_code == 200 and '"length"' in reply.text
                received.append(reply.headers["x-request-id"])

    for _ in range(100):
        server = Server(tmp_path, *arguments)
        with Customer(server.url, "a", key) as customer, ThreadPoolExecutor(4) as pool:
            assert customer.get("/v1/account").json()["balance"]["reserved"] == "0.00"
            workers = [pool.submit(work, customer, stream) for stream in (False, True) * 2]
            time.sleep(chance.uniform(0, 0.15))
            server.process.kill()
            server.process.wait()
            assert [worker.result() for worker in workers] == [None] * 4

    with Server(tmp_path, *arguments) as server:
        customer = Customer(server.url, "a", key)
        charged = Counter(line.split(",")[1] for line in customer.get("/v1/usage.csv").text.splitlines()[1:])
        assert len(received) > 100 and set(received) <= set(charged) and set(charged.values()) == {1}
        assert tuple(map(Decimal, money(customer))) == (0, 10000 - Decimal(len(charged)) / 100, 0)
    assert len(os.listdir(tmp_path / "data/running")) <= 2


@pytest.mark.parametrize("seconds, ending, credit", [(60, '"length"', "99.50"), (0, "overloaded_error", "100.00")])
def test_sigterm_lets_requests_finish_or_cuts_them_off_for_free(tmp_path, seconds, ending, credit):
    with Server(tmp_path, *shop(tmp_path), *SLOWLY, "--drain-seconds", seconds) as server:
        body = {"messages": user("Hi"), "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.customer("a", "--credit", "100").stream("POST", "/v1/chat/completions", json=body) as reply:
            server.process.terminate()
            assert ending in reply.read().decode()[-500:]
        server.process.wait(60)
    assert tallow(tmp_path, "account", "list").splitlines()[1].split()[:2] == ["a", credit]
