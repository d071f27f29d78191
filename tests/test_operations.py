"""Settings, TLS, CORS, logs and metrics; and the examples of embedding."""

import contextlib
import json
import re
import ssl
import subprocess

import httpx
import pytest
import trustme
from harness import FIXTURES, KEY, Exited, Server, binary, checkpoint, eventually, shop, user, write_cards
from prometheus_client.openmetrics.parser import text_string_to_metric_families


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_override_the_environment_which_overrides_the_file(tmp_path, encoding, newline):
    checkpoint("awq", tmp_path / "etc/model")
    settings = 'models = ["model"]\nthreads = 1\nkv_cache = "3MiB"\ndevice = "reference"\nlog_format = "json"\n'
    (tmp_path / "etc/tallow.toml").write_text(settings, encoding=encoding, newline=newline)
    env = {"TALLOW_THREADS": "2", "TALLOW_KV_CACHE": "4MiB", "TALLOW_PORT": "tcp://10.0.0.1:80"}
    with Server(tmp_path, "--config", "etc/tallow.toml", "--threads", "3", env=env) as server:
        id = server.post().headers["x-request-id"]
        assert "on reference with 3 threads" in server.log and "KV cache: 4.0 MiB" in server.log
        line = json.loads(server.wait_for(rf".*{id}.*"))
        assert (line["span"]["id"], line["account"], line["completion"]) == (id, "owner", 8)


@pytest.mark.parametrize(
    "line, message",
    [
        ("prot = 1", "`prot`: there is no such setting.*port"),
        ("[serve]\nport = 1", "`serve`: there is no such setting"),
        ("port = 99999", "`port`: invalid value"),
        ("port = [1]", "`port`: it can't be"),
        ('cors_origins = ["example.com"]', "`cors_origins`.*https://example.com"),
        ('data_dir = ""', "`data_dir`: it is empty"),
        ("port 1", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, line, message):
    (tmp_path / "tallow.toml").write_text(line)
    with pytest.raises(Exited, match=f"tallow.toml.*{message}"):
        Server(tmp_path, "no-model", "--config", "tallow.toml")


@pytest.mark.parametrize(
    "card, message",
    [
        ('base = "nothing"', "the base of x"),
        ('base = "flat"', "a profile itself"),
        ('base = "base"\nsource = "weights"', "from its base"),
        ('base = "base"\nprice = { input = 1, ouput = 2 }', "ouput"),
        ('base = "base"\nprice = { input = -1, output = 2 }', "negative"),
        ('base = "base"\neffort = "hgih"', "hgih"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, card, message):
    write_cards(tmp_path, {"x": card})
    with pytest.raises(Exited, match=message):
        Server(tmp_path, "x.toml", *shop(tmp_path))


def test_profiles_share_a_base_that_is_named_by_its_path(tmp_path):
    shop(tmp_path / "cards")
    write_cards(tmp_path / "cards", dict.fromkeys("ab", 'base = "base.toml"'))
    with Server(tmp_path, "cards/a.toml", "cards/b.toml") as server:
        assert [model.id for model in server.openai.models.list()] == ["a", "b", "base"] and server.log.count(
            "Loaded"
        ) == 1


def test_tls_cors_and_a_port_for_metrics(tmp_path, tiny):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    options = "--tls-cert both.pem --tls-key both.pem --cors-origins https://app.example --metrics-listen 127.0.0.1:0"
    with Server(tmp_path, *shop(tmp_path), *options.split()) as server:
        client = httpx.Client(base_url=server.url, verify=trust, headers={"x-api-key": KEY})
        for _ in range(2):
            client.post(
                "/v1/messages", json={"model": "chat", "messages": user("Hi"), "max_tokens": 5, "ignore_eos": True}
            )

        def allowed(client, origin):
            asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            return client.options("/v1/messages", headers=asked).headers.get("access-control-allow-origin")

        assert server.url.startswith("https") and allowed(client, "https://app.example") == "https://app.example"
        assert allowed(client, "https://other.example") is allowed(tiny.http, "https://app.example") is None

        url = re.search(r"Metrics at (\S+)", server.log)[1]
        text = httpx.get(url).text
        assert text == client.get("/metrics").text and httpx.get(url.replace("metrics", "v1/models")).status_code == 404
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {sample.name: sample.value for sample in samples if sample.labels.get("model") == "chat"}
    counts = [
        values[f"tallow_{name}_count"]
        for name in ("queue_seconds", "first_token_seconds", "token_seconds", "cache_hit_ratio")
    ]
    assert counts == [2, 2, 8, 2] and values["tallow_cache_hit_ratio_sum"] > 0.5
    assert (values["tallow_requests_total"], values["tallow_queued_requests"], values["tallow_running_requests"]) == (
        2,
        0,
        0,
    )


def test_the_engine_as_a_library(tiny):
    prompt = tiny.http.post("/v1/tokenize", json={"messages": user("Hi")}).json()["tokens"]
    command = [binary("examples/generate"), FIXTURES / "autoround-w4", ",".join(map(str, prompt)), "1,2"]
    first, second = map(json.loads, subprocess.check_output(command).splitlines())
    # A bias that forces the first token changes nothing only if it is the one that the server picks anyway.
    greedy = {"temperature": 0, "max_tokens": 1, "logprobs": True}
    assert tiny.chat(**greedy)["choices"] == tiny.chat(**greedy, logit_bias={first[0]: 100})["choices"]
    assert len(first) == len(second) == 16 and first != second


def test_the_router_in_a_program_with_its_own_authentication(tmp_path):
    command = [binary("examples/mounted"), checkpoint("awq", tmp_path / "model"), tmp_path / "data"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as site:
        try:
            url, cookie = re.search(r"on (\S+)\. Send the cookie (\S+)", site.stdout.readline()).groups()
            body, guest = (
                {"messages": user("Hi"), "max_tokens": 3},
                httpx.Client(base_url=f"{url}/llm", headers={"Cookie": cookie}),
            )
            assert httpx.post(f"{url}/llm/v1/chat/completions", json=body).status_code == 401
            assert "page/main.js" in guest.get("/").text and guest.get("/page/main.js").status_code == 200
            assert guest.post("/v1/chat/completions", json=body).json()["model"] == "assistant"
            assert (
                len(guest.get("/v1/usage").json()["requests"]) == 1 and guest.get("/admin/accounts").status_code == 403
            )
        finally:
            site.kill()


def test_the_gauges_that_gateways_read(tmp_path):
    model = checkpoint("llama-f32", tmp_path / 'ti"ny')
    with Server(tmp_path, model, "--device", "reference", "--kv-cache", "400kB") as server:

        def gauges():
            families = text_string_to_metric_families(server.http.get("/metrics").text)
            found = {family.name: family.samples for family in families if family.name.startswith("vllm:")}
            names = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"
            assert [[sample.labels for sample in samples] for samples in found.values()] == [
                [{"model_name": 'ti"ny'}]
            ] * 3
            return tuple(found[f"vllm:{name}"][0].value for name in names)

        # The cache holds only one of these prompts at a time.
        length = int(re.search(r"or (\d+) tokens for each", server.log)[1]) * 11 // 20
        with contextlib.ExitStack() as requests:
            for letter in "abc":
                requests.enter_context(server.raw_post(KEY, messages=user(letter * length), ignore_eos=True))
            eventually(lambda: (now := gauges())[:2] == (2, 1) and 0.5 < now[2] <= 1)
        eventually(lambda: gauges() == (0, 0, 0))
