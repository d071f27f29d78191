"""Starts the real binary on a loopback port."""

import functools
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import httpx
import openai

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
KEY = "sk-test-0123456789"
STRICTLY = {"max_retries": 0, "_strict_response_validation": True}


@functools.cache
def binary(name="tallow"):
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    return f"{json.loads(metadata)['target_directory']}/debug/{name}"


def checkpoint(fixture, folder):
    """A fixture and the tokenizer, together as a servable folder."""
    shutil.copytree(FIXTURES / fixture, folder)
    shutil.copytree(FIXTURES / "tokenizer", folder, dirs_exist_ok=True)
    return folder


def write_cards(folder, cards):
    """Takes the rest of each card by its id, and returns the files' names."""
    for id, rest in cards.items():
        (folder / f"{id}.toml").write_text(f'id = "{id}"\n{rest}')
    return [f"{id}.toml" for id in cards]


def shop(folder):
    """Cards for a tiny model that is the owner's alone, and three profiles on it."""
    checkpoint("autoround-w4", folder / "weights")
    cards = {
        "base": 'source = "weights"',
        # Ten tokens cost a cent.
        "flat": 'base = "base"\nprice = { input = 0, output = 1000 }',
        "chat": 'base = "base"\ninstructions = "Be the house."\nprice = { input = 3, cached_input = 0.3, output = 15 }',
        "coder": 'base = "base"\nmetering = "per_call"\ndefault_max_tokens = 7',
    }
    return [*write_cards(folder, cards), "--kv-cache", "64MiB", "--threads", "1"]


def user(text):
    return [{"role": "user", "content": text}]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def tallow(folder, *arguments, status=0):
    """Runs a command on the data of the server in `folder`, and returns what it printed."""
    result = subprocess.run(
        [binary(), *map(str, arguments), "--data-dir", folder / "data"], capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).strip()


class Site:
    """A web server on a loopback address. `answer` takes a request, and gives a status, a body and maybe headers."""

    def __init__(self, answer, host="127.0.0.1"):
        self.answer, self.requests, site = answer, [], self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.requests.append(self)
                status, body, *headers = site.answer(self)
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer((host, 0), Handler)
        self.url = f"http://{host}:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()


class Exited(Exception):
    """The server ended before it was ready. Holds its output."""


class Sdks:
    """Both SDKs' clients, with strict validation, for a `url` and a `key`."""

    key = KEY

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, **STRICTLY)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.key, **STRICTLY)


class Customer(httpx.Client, Sdks):
    def __init__(self, url, name, key):
        super().__init__(base_url=url, headers={"x-api-key": key}, timeout=120, verify=False)
        self.url, self.name, self.key = url, name, key

    def ask(self, text="Hi", **fields):
        return self.post(
            "/v1/chat/completions", json={"messages": user(text), "max_tokens": 10, "ignore_eos": True, **fields}
        )

    def usage(self):
        return self.get("/v1/usage?limit=1000").json()


class Server(Sdks):
    READY = r"curl .*\n"

    def __init__(self, folder, *arguments, key=KEY, env=None, **options):
        self.log_path = folder / "server.log"
        environment = {
            **os.environ,
            "TALLOW_API_KEY": key or "",
            "TALLOW_DATA_DIR": str(folder / "data"),
            "TALLOW_CACHE_DIR": str(folder / "cache"),
            **(env or {}),
        }
        self.folder = folder
        with self.log_path.open("w") as log:
            command = self.command(list(map(str, arguments)))
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=folder, **options)
        try:
            self.curl_line = self.wait_for(self.READY, seconds=900)
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Listening on (\S+)\.\s", self.log)[1]
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)

    def command(self, arguments):
        port = [] if "--port" in arguments else ["--port", "0"]
        return [os.environ.get("TALLOW_BINARY") or binary(), "serve", *port, *arguments]

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for(self, pattern, seconds=60):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.log)):
            if self.process.poll() is not None:
                assert self.process.returncode != 0 and "panicked" not in self.log
                raise Exited(self.log)
            assert time.monotonic() < deadline, f"no {pattern} in {self.log}"
            time.sleep(0.02)
        return found[0]

    def post(self, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 8, **fields})

    def raw_post(self, key, **fields):
        """Sends a chat request, and returns its socket unread."""
        body = json.dumps(fields)
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        return connection

    def customer(self, name, *options, manage=False):
        """A new account, and a client with a key of it."""
        tallow(self.folder, "account", "create", name, *options)
        return Customer(self.url, name, tallow(self.folder, "key", "create", name, *["--manage"] * manage))

    def chat(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return response.json()

    def text(self, **fields):
        return self.chat(**fields)["choices"][0]["message"]["content"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert "panicked" not in self.log


class ScriptedServer(Server):
    """The same routes, service and engine, around a model that says what `formats.say` tells it to."""

    READY = r"Listening on .*\n"

    def command(self, arguments):
        return [binary("tallow-scripted"), *arguments]

    def __exit__(self, *_):
        self.process.kill()
        assert "panicked" not in self.log
