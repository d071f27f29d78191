"""What must hold once the crowd has gone."""

import csv
import statistics
from collections import Counter
from decimal import Decimal

from cases import PRICES
from crowd import Account
from harness import Server, user
from prometheus_client.openmetrics.parser import text_string_to_metric_families

KINDS = "prompt", "cached", "completion"
# What the allocator may come to keep, in MB, between the second quarter of a run and the last.
MOST_GROWTH = 16


def metrics(server: Server) -> dict[str, float]:
    """Summed over the models. Tokens are under their kind."""
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            sums[sample.labels.get("kind", sample.name)] += sample.value
    return dict(sums)


def is_idle(server: Server) -> bool:
    now = metrics(server)
    gauges = now["tallow_queued_requests"], now["tallow_running_requests"], now["vllm:kv_cache_usage_perc"]
    accounts = server.http.get("/admin/accounts").json()["data"]
    return not any(gauges) and not any(Decimal(account["balance"]["reserved"]) for account in accounts)


def check_pages(server: Server) -> None:
    """A context is as long as its pool, so an answer that fills it needs every page."""
    for model in server.openai.models.list():
        reply = server.chat(model=model.id, messages=user("Hi"), max_tokens=10**6, ignore_eos=True)
        assert reply["usage"]["total_tokens"] == model.context_length, f"{model.id} has lost pages"


def check_ledger(server: Server, accounts: list[Account]) -> Counter[str]:
    """Returns how many requests were abandoned at each stage."""
    everyone = list(csv.DictReader(server.http.get("/v1/usage.csv").text.splitlines()))
    for account in accounts:
        rows = list(csv.DictReader(account.reader.get("/v1/usage.csv").text.splitlines()))
        for row in rows:
            prompt, cached, output = tokens(row)
            price = (prompt - cached) * PRICES["input"] + cached * PRICES["cached_input"] + output * PRICES["output"]
            assert Decimal(row["cost_usd"]) * 10**6 == price and row["outcome"] in ("finished", "abandoned"), row
        left = Decimal(account.reader.usage()["balance"]["credit"])
        assert 0 <= left == Decimal(account.credit) - sum(Decimal(row["cost_usd"]) for row in rows), account.name
        charged = Counter((row["model"], *tokens(row)) for row in rows if row["key_name"] == "reader")
        assert charged == Counter(account.usages), f"{account.name}'s charges are not those of its replies"
        everyone += rows

    counted = metrics(server)
    assert len({row["id"] for row in everyone}) == len(everyone) == counted["tallow_requests_total"]
    assert [sum(column) for column in zip(*map(tokens, everyone), strict=True)] == [counted[kind] for kind in KINDS]
    abandoned = (tokens(row) for row in everyone if row["outcome"] == "abandoned")
    return Counter(
        "abandoned in decoding" if output else "abandoned in prefill" if prompt else "abandoned in the queue"
        for prompt, _, output in abandoned
    )


def tokens(row: dict[str, str]) -> tuple[int, ...]:
    return tuple(int(row[f"{kind}_tokens"]) for kind in KINDS)


def by_quarter(megabytes: list[float]) -> list[float]:
    """The median of each quarter of the samples."""
    count = len(megabytes)
    return [statistics.median(megabytes[count * n // 4 : count * (n + 1) // 4 + 1]) for n in range(4)]
