"""The clients: those that read their answers, those that hang up, and those that never read."""

import contextlib
import json
import random
import socket
import struct
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import anthropic
import openai
from cases import Case, prose
from formats import FORMATS, Chat, Format, Reply
from harness import Customer, Server

# The server cuts a client off after two minutes in which it reads nothing, so some wait for that.
LONGEST_IDLING = 150
STATUS_BYTES = len("HTTP/1.1 200")


class Account:
    """Only readers use the first key, so that its charges can be matched with replies."""

    def __init__(self, server: Server, name: str, credit: str, is_poor: bool = False):
        self.name, self.credit, self.is_poor = name, credit, is_poor
        plan = {"name": name, "credit": credit, "requests_per_minute": 10**6}
        server.http.post("/admin/accounts", json=plan).raise_for_status()
        keys = (server.http.post(f"/admin/accounts/{name}/keys", json={"name": use}) for use in ("reader", "other"))
        self.reader, self.other = (Customer(server.url, name, key.json()["key"]) for key in keys)
        # The model and the prompt's, cached and output tokens of each reply.
        self.usages: list[tuple[str, int, int, int]] = []


def check_status(reply: bytes, account: Account) -> None:
    assert reply.startswith(b"HTTP/1.1 200") or account.is_poor and reply.startswith(b"HTTP/1.1 429"), reply


class Crowd:
    def __init__(self, server: Server, solos: list[tuple[Case, Reply]], accounts: list[Account]):
        self.server, self.solos, self.accounts = server, solos, accounts
        self.stop = threading.Event()
        self.threads: list[threading.Thread] = []
        self.faults: list[str] = []
        self.events: list[str] = []
        # When each thread that is waiting for the server began to.
        self.waiting: dict[int, float] = {}
        self.longest_wait = 0.0
        # Still open when the crowd stops, as the server must settle them unaided.
        self.unread: list[socket.socket] = []

    def start(self, clients: int, seed: int) -> None:
        roles = [self.read] * 6 + [self.hang_up] * 3 + [self.never_read]
        for index in range(clients):
            arguments = roles[index % len(roles)], random.Random(f"{seed} {index}")
            self.threads.append(threading.Thread(target=self.repeat, args=arguments, daemon=True))
            self.threads[-1].start()

    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self.threads)

    def tally(self) -> Counter[str]:
        return Counter(self.events)

    def repeat(self, role: Callable[[random.Random, Account], None], chance: random.Random) -> None:
        while not self.stop.is_set():
            try:
                role(chance, chance.choice(self.accounts))
            except Exception:
                self.faults.append(traceback.format_exc())
                return

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self.waiting[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self.longest_wait = max(self.longest_wait, time.monotonic() - self.waiting.pop(threading.get_ident()))

    def read(self, chance: random.Random, account: Account) -> None:
        case, solo = chance.choice(self.solos)
        api = chance.choice(FORMATS)(account.reader, chance.random() < 0.5, case.model)
        try:
            with self.watched():
                reply = case.ask(api)
        except (openai.RateLimitError, anthropic.RateLimitError) as refusal:
            assert "Quota exceeded" in refusal.message and account.is_poor, refusal
            self.events.append("refused for want of credit")
            return
        account.usages.append((case.model, reply.prompt, reply.cached, reply.output))
        assert reply == solo, f"{api.path}, stream={api.stream}\n{case}\nalone: {solo}\nin the crowd: {reply}"
        self.events.append("answers equal to their solo runs")

    def hang_up(self, chance: random.Random, account: Account) -> None:
        """The ledger tells afterwards whether one that waited was queued, in its prompt or in its answer."""
        stage = chance.choice(["in the headers", "in the body", "after a wait", "after a wait", "within the stream"])
        # A new prompt takes several steps to read.
        case = replace(chance.choice(self.solos)[0], text=prose(chance, 100))
        is_streamed = stage == "within the stream" or chance.random() < 0.5
        head, body = self.request(chance.choice(FORMATS), case, account, stream=is_streamed)
        with self.connect() as connection, self.watched():
            if stage == "in the headers":
                connection.sendall(head[: chance.randrange(len(head))])
            else:
                connection.sendall(head + body[: chance.randrange(len(body)) if stage == "in the body" else None])
            if stage == "within the stream":
                with connection.makefile("rb") as stream:
                    check_status(stream.read(chance.randrange(STATUS_BYTES, 4000)), account)
            else:
                self.stop.wait(10 ** chance.uniform(-3, 1))
            # Half of them end with a reset.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", chance.getrandbits(1), 0))
        self.events.append(f"hung up {stage}")

    def never_read(self, chance: random.Random, account: Account) -> None:
        case, connection = chance.choice(self.solos)[0], self.connect()
        # Scores make the answer several times the size of the sockets' buffers.
        fields = {"stream": chance.random() < 0.8, "logprobs": True, "top_logprobs": 20}
        connection.sendall(b"".join(self.request(Chat, case, account, **fields)))
        with self.watched():
            if fields["stream"]:
                check_status(connection.recv(STATUS_BYTES, socket.MSG_PEEK | socket.MSG_WAITALL), account)
        self.events.append("never read")
        if self.stop.wait(chance.uniform(0, LONGEST_IDLING)):
            self.unread.append(connection)
        else:
            connection.close()

    def connect(self) -> socket.socket:
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # The server's buffer is sized by this, and would otherwise hold megabytes.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        connection.connect(("127.0.0.1", urlsplit(self.server.url).port))
        return connection

    def request(self, format: type[Format], case: Case, account: Account, **fields: Any) -> tuple[bytes, bytes]:
        """The head and the body of a request for a long answer."""
        api = format(account.other, model=case.model)
        asked = api.body(case.messages(api), **{**case.options, "limit": 400, "stop": None})
        body = json.dumps({**asked, "ignore_eos": True, "store": False, **fields}).encode()
        headers = f"Host: x\r\nConnection: close\r\nx-api-key: {account.other.key}\r\nContent-Length: {len(body)}"
        return f"POST {api.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode(), body
