"""Crowds a server of tiny models whose cache is far too small, and checks that nothing was lost or changed."""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path

import audit
from cases import Case, write_models
from crowd import Account, Crowd
from formats import Chat
from harness import Server, eventually

# Room for two or three requests on each model.
KV_CACHE = "6MiB"
# A request that takes this many seconds is stuck.
PATIENCE = 180
# A shorter run is mostly the filling of caches, and may miss a stage.
SETTLED_SECONDS = 600


def megabytes(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])) * 1024 / 1e6


def watch(server: Server, crowd: Crowd, seconds: int) -> list[float]:
    """Stops the crowd when the time is up. Returns the server's memory at each second until then."""
    start, memory = time.monotonic(), list[float]()
    while crowd.is_running() or crowd.faults:
        time.sleep(1)
        now = time.monotonic()
        assert server.process.poll() is None, "the server has exited"
        assert not crowd.faults, crowd.faults[0]
        assert now - min(crowd.waiting.copy().values(), default=now) < PATIENCE, "a request is stuck"
        if not crowd.stop.is_set():
            memory.append(megabytes(server))
            if len(memory) % 60 == 0:
                print(f"{now - start:.0f} s: {len(crowd.events)} requests, {memory[-1]:.0f} MB", flush=True)
        if now - start >= seconds:
            crowd.stop.set()
    return memory


def soak(server: Server, seconds: int, clients: int, seed: int) -> None:
    chance = random.Random(seed)
    cases = [Case.draw(chance) for _ in range(min(10 * seconds, 600))]
    solos = [(case, case.ask(Chat(server, model=case.model))) for case in cases]
    accounts = [Account(server, f"rich-{index}", "100000") for index in range(5)]
    accounts.append(Account(server, "poor", f"{seconds / 2000:.4f}", is_poor=True))
    crowd = Crowd(server, solos, accounts)
    crowd.start(clients, seed)
    try:
        memory = audit.by_quarter(watch(server, crowd, seconds))
    finally:
        crowd.stop.set()

    eventually(lambda: audit.is_idle(server), PATIENCE)
    audit.check_pages(server)
    stages = audit.check_ledger(server, accounts)
    for event, count in sorted((crowd.tally() + stages).items()):
        print(f"{count:>8} {event}")
    print(f"The longest wait was {crowd.longest_wait:.1f} s.")
    print(f"Memory in each quarter: {', '.join(f'{size:.0f}' for size in memory)} MB.")
    if seconds >= SETTLED_SECONDS:
        assert len(stages) == 3, "no request was abandoned at some stage"
        assert memory[3] - memory[1] <= audit.MOST_GROWTH, "memory grows"
    for connection in crowd.unread:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1800)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder, *write_models(folder), "--kv-cache", KV_CACHE, "--threads", 1) as server:
            try:
                soak(server, options.seconds, options.clients, options.seed)
            except BaseException:
                print("The server's log ends:", *server.log.splitlines()[-10:], sep="\n")
                raise
    print("Nothing was lost.")


if __name__ == "__main__":
    main()
