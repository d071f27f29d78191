"""Two replicas on one PostgreSQL, behind smg and behind vllm-router."""

import contextlib
import itertools
import random
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import pytest
import test_accounts
import test_billing
from cluster import ROUTERS, SESSION_HEADERS, Postgres, router
from harness import Customer, Server, eventually, shop, tallow, user
from test_billing import money


@pytest.fixture(scope="module")
def database():
    with Postgres() as database, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TALLOW_DATABASE", database.url)
        yield database


def replica(folder, *options):
    return Server(folder, *shop(folder), "--lease-seconds", "3", *options)


@pytest.fixture(scope="module")
def pair(database, tmp_path_factory):
    with replica(tmp_path_factory.mktemp("one")) as one, replica(tmp_path_factory.mktemp("other")) as other:
        yield one, other


@pytest.fixture(scope="module", params=ROUTERS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def front(kind, pair):
    with router(kind, pair) as url:
        yield url


@pytest.fixture
def hosted(pair):
    return pair[0]


class Routed(Customer):
    """Routers need a model's name, and smg a bearer token."""

    def __init__(self, url, customer):
        super().__init__(url, customer.name, customer.key)
        self.headers["Authorization"] = f"Bearer {self.headers.pop('x-api-key')}"

    def ask(self, text="Hi", **fields):
        return super().ask(text, model="flat", **fields)


def unlimited(server):
    return server.customer(uuid.uuid4().hex, "--credit", "1000", "--requests-per-minute", "1000000")


def served(server, customer):
    return server.log.count(f'account="{customer.name}"')


# These take `hosted`, which here is on PostgreSQL.
test_a_race_for_a_balance = test_billing.test_thirty_requests_race_for_a_balance_that_covers_ten
test_costs = test_billing.test_the_cost_is_the_reported_usage_at_three_prices_and_the_cache_is_private
test_hanging_up = test_billing.test_a_client_that_hangs_up_pays_for_what_was_computed
test_keys = test_accounts.test_keys_are_shown_once_and_stop_at_once
test_rates = test_accounts.test_the_rate_limit_is_for_an_account_and_counting_has_its_own
test_admin = test_accounts.test_the_admin_routes


@pytest.mark.parametrize("limit", ["--credit 0.1", "--credit 9 --requests-per-minute 10"])
def test_replicas_share_a_balance_and_a_rate_limit(pair, limit):
    customer = pair[0].customer(limit[2:], *limit.split())
    with ThreadPoolExecutor(30) as pool:
        replies = pool.map(lambda client: client.ask(), [customer, Routed(pair[1].url, customer)] * 15)
    assert Counter(reply.status_code for reply in replies) == {200: 10, 429: 20}


def test_conversations_hit_the_cache_nearly_as_on_one_replica(kind, pair, front):
    def cached_share(url, header=None):
        customer, chance = unlimited(pair[0]), random.Random(1)
        talks = [(Routed(url, customer), user(chance.randbytes(100).hex())) for _ in range(12)]

        def take_turn(client, talk):
            client.headers.update({header: talk[0]["content"][:9]} if header else {})
            answer = client.ask(messages=talk, temperature=0).json()["choices"][0]["message"]["content"]
            talk += [{"role": "assistant", "content": answer}, *user("And what happened then? " * 2)]

        with ThreadPoolExecutor(4) as pool:
            for _ in range(4):
                list(pool.map(take_turn, *zip(*chance.sample(talks, len(talks)), strict=True)))
        (total,) = customer.get("/v1/usage/daily").json()["data"]
        return total["cached_tokens"] / total["prompt_tokens"], min(served(server, customer) for server in pair)

    # Only smg knows a conversation by its text.
    routed, fewest = cached_share(front, SESSION_HEADERS[kind] if kind == "vllm-router" else None)
    with router(kind, pair, "--policy round_robin") as url:
        (alone, _), (blind, _) = cached_share(pair[0].url), cached_share(url)
    print(f"cached: {alone:.1%} alone, {routed:.1%} routed, {blind:.1%} in turn; the less busy replica had {fewest}")
    assert routed >= 0.9 * alone > blind and alone > 0.5 and fewest > 0


def test_previous_response_id_needs_a_session_header(kind, pair, front):
    customer, chance = Routed(front, unlimited(pair[0])), random.Random(2)

    def chain(headers):
        body = {"model": "flat", "max_output_tokens": 4}
        for _ in range(4):
            reply = customer.post("/v1/responses", json=body | {"input": chance.randbytes(20).hex()}, headers=headers)
            if not reply.is_success:
                return "was not found" in reply.text and "lost"
            body["previous_response_id"] = reply.json()["id"]
        return "kept"

    assert {chain({SESSION_HEADERS[kind]: f"talk-{number}"}) for number in range(20)} == {"kept"}
    assert all(served(server, customer) for server in pair)
    assert "lost" in {chain({}) for _ in range(20)}


def test_the_router_passes_on_options_streams_and_refusals(kind, pair, front):
    direct = unlimited(pair[0])
    options, routed = {"temperature": 0, "response_format": {"type": "json_object"}}, Routed(front, direct)
    assert routed.ask(**options).json()["choices"] == direct.ask(**options).json()["choices"]
    body = {"model": "flat", "messages": user("Hi"), "max_tokens": 3, "stream": True}
    assert "message_stop" in routed.post("/v1/messages", json=body).text
    assert "insufficient_quota" in Routed(front, pair[0].customer(f"poor-{kind}")).ask().text
    assert Routed(front, Customer(front, "stranger", "sk-wrong")).ask().status_code == 401


@contextlib.contextmanager
def load(customer):
    """Keeps eight requests going, and gives the ids of the whole answers and the statuses of the rest."""
    answered, failures, is_over, numbers = [], [], threading.Event(), itertools.count()

    def work():
        while not is_over.is_set():
            with contextlib.suppress(httpx.TransportError):
                reply = customer.ask(random.Random(next(numbers)).randbytes(30).hex(), max_tokens=100)
                answered.append(reply.json()["id"]) if reply.is_success else failures.append(reply.status_code)

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work) for _ in range(8)]
        try:
            yield answered, failures
        finally:
            is_over.set()
        assert [worker.result() for worker in workers] == [None] * 8


def more(answered):
    enough = len(answered) + 20
    eventually(lambda: len(answered) >= enough)


def charges(customer):
    """The ids of the answers that were paid for, once the balance has been checked against them."""
    eventually(lambda: money(customer)[2] == "0.00")
    rows = [line.split(",") for line in customer.get("/v1/usage.csv").text.splitlines()]
    ids = [row[rows[0].index("response_id")] for row in rows[1:]]
    assert len(set(ids)) == len(ids) and Decimal(money(customer)[1]) == 1000 - Decimal(len(ids)) / 10
    return set(ids)


def test_a_replica_is_killed_under_load(kind, pair, tmp_path):
    survivor, victim = pair[0], replica(tmp_path, "--device", "reference")
    customer = unlimited(survivor)
    with contextlib.ExitStack() as at_end, router(kind, [survivor, victim]) as url:
        at_end.callback(victim.process.kill)
        with load(Routed(url, customer)) as (answered, failures):
            eventually(lambda: served(victim, customer))
            with victim.raw_post(customer.key, messages=user("Hi"), max_tokens=2000, ignore_eos=True):
                eventually(lambda: Decimal(money(customer)[2]) > 2)
                victim.process.kill()
            victim.process.wait()
            more(answered)
    paid = charges(customer)
    # A kill between a charge and its reply leaves an answer that was paid for and never seen.
    assert not failures and set(answered) <= paid and len(paid - set(answered)) <= 8


def test_the_database_crashes_under_load(database, pair, front):
    customer = unlimited(pair[0])
    with load(Routed(front, customer)) as (answered, failures):
        more(answered)
        database.run("stop")
        try:
            assert customer.ask().status_code == 503
        finally:
            database.run("start")
        more(answered)
    assert set(failures) <= {503} and charges(customer) == set(answered)


def test_a_stream_that_ends_while_the_database_is_down_is_charged(database, pair):
    customer = unlimited(pair[0])
    body = {"model": "flat", "messages": user("Hi"), "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with customer.stream("POST", "/v1/chat/completions", json=body) as stream:
        database.run("stop")
        try:
            assert customer.ask().status_code == 503
        finally:
            database.run("start")
        assert stream.read().endswith(b"data: [DONE]\n\n")
    assert list(money(customer)[1:]) == ["998.00", "0.00"]


def test_a_wrong_database_is_named_and_its_password_is_not(database, tmp_path):
    for url, message in [
        ("mysql://ana:hunter2@127.0.0.1/x", "must be a URL such as postgres://"),
        (database.url.replace("secret", "hunter2"), "password authentication failed"),
    ]:
        error = tallow(tmp_path, "account", "list", "--database", url, status=1)
        assert message in error and "hunter2" not in error
    assert "secret" not in tallow(tmp_path, "serve", "--help")
    (tmp_path / "unquoted.toml").write_text(f"\ndatabase = {database.url}")
    error = tallow(tmp_path, "account", "list", "--config", tmp_path / "unquoted.toml", status=1)
    assert "line 2" in error and "secret" not in error
    assert "pg_dump" in tallow(tmp_path, "backup", tmp_path / "copy", status=1)
