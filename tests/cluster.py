"""A real PostgreSQL server and real routers, on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
from harness import ROOT, eventually

# As docs/deploy.md gives them.
ROUTERS = {
    "smg": "launch --sticky-sessions --disable-tokenizer-autoload --control-plane-api-keys ops:ops:admin:secret",
    "vllm-router": "--session-affinity hard",
}
ROUTING = "--policy cache_aware --health-check-interval-secs 1 --disable-circuit-breaker"
SESSION_HEADERS = {"smg": "X-SMG-Routing-Key", "vllm-router": "X-Session-ID"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


class Postgres:
    def __init__(self):
        if subprocess.call([ROOT / "scripts/postgres", "find"]):
            pytest.skip("needs PostgreSQL")
        self.folder, self.port = tempfile.TemporaryDirectory(), free_port()
        self.url = self.run("start")

    def run(self, command):
        return subprocess.check_output([ROOT / "scripts/postgres", command, self.folder.name, self.port]).decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.folder:
            self.run("stop")


@contextlib.contextmanager
def router(name, replicas, routing=ROUTING):
    """Gives its URL, once it has every replica."""
    port, workers = free_port(), [replica.url for replica in replicas]
    command = [Path(sys.executable).with_name(name), *f"{ROUTERS[name]} {routing} --log-level error".split()]
    command += f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}".split()
    command += ["--worker-urls", *workers] if name == "vllm-router" else []
    control = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer secret"})

    def healthy():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return sum(worker["is_healthy"] for worker in control.get("/workers").json()["workers"])

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: healthy() is not None)
            for url in workers if name == "smg" else []:
                worker = {"url": url, "runtime_type": "generic", "models": [{"id": "flat"}]}
                control.post("/workers", json=worker).raise_for_status()
            eventually(lambda: healthy() == len(workers))
            yield str(control.base_url)
        finally:
            process.kill()
