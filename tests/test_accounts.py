"""Keys, limits, profiles, and who may see what."""

import contextlib
import csv
import io
import json
import re
import shutil

import httpx
import pytest
from formats import say
from harness import ROOT, Customer, Server, eventually, shop, tallow, user

PATHS = json.loads((ROOT / "docs/openapi.json").read_text())["paths"]
ROUTES = [
    (method.upper(), path) for path in PATHS for method in PATHS[path] if method != "parameters" and path != "/health"
]


def test_no_route_answers_without_a_key_or_shows_another_account(hosted):
    victim, snoop = (hosted.customer(name, "--credit", "7.77", manage=True) for name in ("victim", "snoop"))
    response = victim.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2}).json()["id"]
    key_id = victim.get("/v1/keys").json()["data"][0]["id"]
    for method, path in ROUTES:
        url = path.format(name="victim", id=key_id) + "?name=victim&account=victim"
        for headers in {}, {"x-api-key": victim.key[:-1]}:
            assert httpx.request(method, hosted.url + url, headers=headers, verify=False).status_code == 401, url
        reply = snoop.request(method, url, json={})
        if path.startswith(("/admin", "/metrics")):
            assert (reply.status_code, reply.json()["error"]["type"]) == (403, "permission_error"), url
        elif "{id}" in path:
            assert reply.status_code == 404, url
        else:
            assert not any(secret in reply.text for secret in ("victim", key_id, response)), url
    assert snoop.post("/v1/responses", json={"input": "Hi", "previous_response_id": response}).status_code == 400
    assert victim.ask().status_code == 200


def test_keys_are_shown_once_and_stop_at_once(hosted):
    manager = hosted.customer("keyring", "--credit", "1", manage=True)
    made = [manager.post("/v1/keys", json={"name": name}).json() for name in "abc"]
    holders = [Customer(hosted.url, "keyring", key["key"]) for key in made]
    assert [holders[0].post("/v1/keys").status_code, holders[0].delete(f"/v1/keys/{made[1]['id']}").status_code] == [
        403,
        403,
    ]
    revokers = [
        lambda: manager.delete(f"/v1/keys/{made[0]['id']}"),
        lambda: tallow(hosted.folder, "key", "revoke", made[1]["id"]),
        lambda: hosted.http.delete(f"/admin/accounts/keyring/keys/{made[2]['id']}"),
    ]
    for holder, revoke in zip(holders, revokers, strict=True):
        assert holder.ask().status_code == 200
        revoke()
        assert holder.ask().status_code == 401
    stored = b"".join(path.read_bytes() for path in (hosted.folder / "data").glob("ledger*")).decode("latin1")
    seen = stored + hosted.log + manager.get("/v1/keys").text + tallow(hosted.folder, "key", "list")
    assert not any(holder.key[10:-4] in seen for holder in [manager, *holders])


def test_the_rate_limit_is_for_an_account_and_counting_has_its_own(hosted):
    hasty, other = hosted.customer("hasty"), hosted.customer("unhurried")
    assert [hasty.post("/v1/messages", content="{").status_code for _ in range(121)] == [400] * 120 + [429]
    refusal = Customer(hosted.url, "hasty", tallow(hosted.folder, "key", "create", "hasty")).ask()
    assert refusal.json()["error"]["type"] == "rate_limit_error" and 0 < int(refusal.headers["retry-after"]) <= 60
    assert (
        hasty.post("/v1/tokenize", json={"messages": user("Hi")}).status_code
        == other.get("/v1/models").status_code
        == 200
    )
    assert {hosted.http.get("/v1/models").status_code for _ in range(130)} == {200}
    assert hasty.get("/v1/usage").status_code == hasty.get("/v1/keys").status_code == 200
    tallow(hosted.folder, "account", "set", "hasty", "--requests-per-minute", "500")
    assert hasty.get("/v1/models").status_code == 200


def test_a_full_queue_is_a_503_for_that_account_alone(tmp_path):
    with Server(tmp_path, *shop(tmp_path), "--max-account-requests", "2", "--device", "reference") as server:
        busy, other = (server.customer(name, "--credit", "100", "--requests-per-minute", "9999") for name in "ab")
        with contextlib.ExitStack() as connections:
            for _ in range(2):
                connections.enter_context(
                    server.raw_post(busy.key, messages=user("Hi"), ignore_eos=True, stream=True)
                ).recv(1)
            reserved, refusal = busy.usage()["balance"]["reserved"], busy.ask()
            assert (refusal.status_code, refusal.json()["error"]["type"]) == (
                503,
                "overloaded_error",
            ) and "retry-after" in refusal.headers
            assert busy.usage()["balance"]["reserved"] == reserved and other.ask().status_code == 200
        eventually(lambda: busy.ask().status_code == 200)


def test_a_model_without_a_price_is_the_owners_alone(hosted, tiny):
    browser = hosted.customer("browser", "--credit", "1")
    listed = {model["id"]: (model["price"], model["metering"]) for model in browser.get("/v1/models").json()["data"]}
    assert list(listed) == ["flat", "chat", "coder"] and listed["coder"] == (None, "per_call")
    assert listed["chat"] == ({"input": "3.00", "cached_input": "0.30", "output": "15.00"}, "per_token")
    assert browser.ask(model="base").json()["error"]["message"] == "unknown model: base"
    assert (browser.ask().json()["model"], hosted.chat()["model"]) == ("flat", "base")
    assert tiny.customer("penniless").ask(model="moe").status_code == 200


def test_a_profile_reads_its_instructions_and_keeps_them_private(hosted):
    def count(model, *first):
        return hosted.http.post("/v1/tokenize", json={"model": model, "messages": [*first, *user("Hi")]}).json()

    assert count("chat") == {"count": count("base", {"role": "system", "content": "Be the house."})["count"]}
    assert hosted.chat(model="chat")["usage"]["prompt_tokens"] == count("chat")["count"]
    assert hosted.post(model="chat", messages=user(" ")).json()["error"]["message"] == "No user message provided"
    first = hosted.openai.responses.create(model="chat", input="Hi", max_output_tokens=1)
    later = hosted.openai.responses.create(model="base", input="", previous_response_id=first.id, max_output_tokens=1)
    assert hosted.openai.responses.input_tokens.count(
        model="chat", input="", previous_response_id=first.id
    ).input_tokens == (later.usage.input_tokens + count("chat")["count"] - count("base")["count"])


@pytest.mark.parametrize(
    "schema, answer, status",
    [
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, '{"a":{"b":1}}', 200),
        ({"properties": {"a": {"allOf": [{"type": "string"}, {"type": "integer"}]}}}, '{"a":1}', 200),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, '{"a":[1,1]}', 400),
    ],
)
def test_a_profile_reads_schemas_leniently_and_always_checks(scripted, schema, answer, status):
    format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": status == 200}}
    reply = scripted.post(model="house", messages=user(say(answer)), response_format=format, max_tokens=50)
    assert reply.status_code == status and (json.dumps(answer) if status == 200 else "uniqueItems") in reply.text


def test_the_admin_routes(hosted):
    owner, name = hosted.http, "ana+1@example.com/é"
    root = "/admin/accounts/ana%2B1@example.com%2F%C3%A9"
    assert [owner.post("/admin/accounts", json={"name": name, "credit": 0.1}).status_code for _ in range(2)] == [
        200,
        409,
    ]
    for _ in range(2):
        account = owner.post(f"{root}/credit", json={"amount": "0.2"}, headers={"Idempotency-Key": "order-1"}).json()
        assert account["balance"]["credit"] == "0.30"
    bodies = {"amount": "1", "idempotency_key": "order-1"}, {"amount": "1"}, {"amount": "1,5", "idempotency_key": "2"}
    assert [owner.post(f"{root}/credit", json=body).status_code for body in bodies] == [409, 400, 422]
    assert owner.patch(root, json={"daily_calls": 3}).json()["balance"]["calls"] == 3
    assert "daily_cals" in owner.patch(root, json={"daily_cals": 3}).json()["error"]["message"]
    assert Customer(hosted.url, name, owner.post(f"{root}/keys").json()["key"]).ask().status_code == 200
    assert owner.get(f"{root}/usage").json()["requests"][0]["cost"] == "0.01"
    assert name in [account["name"] for account in owner.get("/admin/accounts").json()["data"]]
    assert owner.get("/admin/accounts/nobody/usage").status_code == 404
    assert owner.post("/admin/roll-up", json={"keep_days": 2}).json() == {"requests": 0}


def test_a_formula_in_an_export_stays_text(hosted):
    hosted.customer("exporter", "--credit", "1")
    names = {"=1+1": "'=1+1", '@a,"b"': '\'@a,"b"', "x;-2": "x;'-2", "ไทย": "ไทย"}
    for name in names:
        customer = Customer(hosted.url, "exporter", tallow(hosted.folder, "key", "create", "exporter", "--name", name))
        customer.ask()
    rows = list(csv.DictReader(io.StringIO(customer.get("/v1/usage.csv").text)))
    assert [(row["key_name"], row["cost_usd"]) for row in reversed(rows)] == [(text, "0.01") for text in names.values()]


def test_commands_work_before_any_server_and_a_backup_restores(tmp_path):
    assert "there is no ledger in" in tallow(tmp_path, "backup", tmp_path / "empty", status=1)
    tallow(tmp_path, "account", "create", "early", "--credit", "5", "--daily-allowance", "0.5")
    key = tallow(tmp_path, "key", "create", "early")
    assert re.fullmatch(r"sk-tallow-\w+", key)
    assert "there is no account `late`" in tallow(tmp_path, "key", "create", "late", status=1)
    assert "plain decimal" in tallow(tmp_path, "account", "credit", "early", "1,000", status=2)
    with Server(tmp_path, *shop(tmp_path)) as server:
        Customer(server.url, "early", key).ask()
        tallow(tmp_path, "backup", tmp_path / "by-command")
        (tmp_path / "by-route").write_bytes(server.http.get("/admin/backup").content)
        usage = tallow(tmp_path, "usage")
    assert re.search(r"early +\S+ +flat +1 +\d+ +0 +10 +0\.01$", usage)
    for copy in "by-command", "by-route":
        shutil.rmtree(tmp_path / "data")
        (tmp_path / "data").mkdir()
        shutil.copy(tmp_path / copy, tmp_path / "data/ledger.sqlite")
        assert tallow(tmp_path, "usage") == usage
        assert json.loads(tallow(tmp_path, "account", "list", "--json"))[0]["balance"]["allowance"] == "0.49"
