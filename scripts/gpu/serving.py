"""Serves tiny models on a GPU and on the CPU's reference operations, and compares their answers."""

import contextlib
import json
import os
import re
import secrets
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

KEY = "sk-" + secrets.token_hex(16)
QUESTIONS = [f"{number} " + "Tell me about tallow. " * number for number in range(4)]
# The models are random, and their log probabilities have a spread of about 2.
MOST_MEDIAN_ERROR = 0.05


@contextlib.contextmanager
def server(tallow: Path, options: str, models: list[Path]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [tallow, "serve", *options.split(), "--port", "0", "--kv-cache", "64MiB", "--data-dir", folder]
        environment = {**os.environ, "TALLOW_API_KEY": KEY}
        process = subprocess.Popen([*map(str, command), *models], stdout=output, stderr=output, env=environment)
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"Listening on (\S+)\. ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield found[1]
        finally:
            process.kill()
            process.wait()


def ask(url: str, model: str, question: str) -> Any:
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16, "logprobs": True}
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)["choices"][0]["logprobs"]["content"]


def errors(ours: Any, theirs: Any) -> Iterator[float]:
    """Up to where a near tie parts the answers. Even there, the likeliest tokens must be about as likely."""
    for one, other in zip(ours, theirs, strict=False):
        yield abs(one["logprob"] - other["logprob"])
        if one["bytes"] != other["bytes"]:
            return


def compare(tallow: Path, options: str, models: list[Path]) -> None:
    wrong = []
    with (
        server(tallow, options, models) as gpu,
        server(tallow, "--device reference", models) as cpu,
        ThreadPoolExecutor() as pool,
    ):
        for model in models:
            ours, theirs = ([pool.submit(ask, url, model.name, text) for text in QUESTIONS] for url in (gpu, cpu))
            found = [
                error for pair in zip(ours, theirs, strict=True) for error in errors(*(each.result() for each in pair))
            ]
            median = statistics.median(found or [float("inf")])
            print(f"{model.name:16} {len(found):3} tokens in common, whose log probabilities differ by {median:.4f}")
            if median > MOST_MEDIAN_ERROR or len(found) <= len(QUESTIONS):
                wrong.append(model.name)
    if wrong:
        raise RuntimeError(f"the answers of {', '.join(wrong)} differ")
