"""Checks tallow's CUDA back end on this machine and times it. Exits with 1 if any part fails or runs out of time."""

import argparse
import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import baselines
import serving

# A run that is killed must leave what it has found.
print = functools.partial(print, flush=True)

HERE = Path(__file__).resolve().parent
TALLOW = HERE / "tallow"
MODELS = sorted(HERE.glob("models/*"))
# Together, the copies of a matrix are well past any second-level cache, even at 3 bits.
WEIGHTS_IN_A_STEP = 500_000_000


@dataclass
class Workload:
    # (outputs, inputs)
    products: list[tuple[int, int]]
    product_rows: list[int]
    # Folders of shapes, each with its numbers of sequences.
    models: dict[str, list[int]]
    context: int
    repeats: int


# The products are an 8B model's: attention's input and output, and the two halves of its MLP.
REAL = Workload(
    products=[(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    product_rows=[1, 16, 128, 2048],
    models={"llama-8b": [1, 8, 32, 128], "llama-8b-w3": [1, 128], "laguna": [1, 8, 32]},
    context=512,
    repeats=30,
)
TINY = Workload(products=[(128, 256)], product_rows=[1, 16], models={"llama-small": [1, 2]}, context=8, repeats=1)


class Run:
    def __init__(self, device: str, seconds: float) -> None:
        self.device, self.deadline = device, time.monotonic() + seconds
        self.is_real = device == "cuda"
        self.workload = REAL if self.is_real else TINY
        self.bandwidth = float("nan")
        self.failed: list[str] = []

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A failure is noted, and cancels nothing else."""
        try:
            yield
        except Exception as error:
            print(f"FAILED: {error}")
            self.failed.append(name)

    def command(self, *words: object, seconds: float = 200, off: str = "") -> str:
        limit = max(min(seconds, self.deadline - time.monotonic()), 1)
        environment = os.environ | {"TALLOW_CUDA_OFF": f"{os.environ.get('TALLOW_CUDA_OFF', '')},{off}"}
        try:
            result = subprocess.run(list(map(str, words)), capture_output=True, timeout=limit, env=environment)
        except subprocess.TimeoutExpired as late:
            raise RuntimeError(f"out of time, after:\n{(late.stdout or b'').decode()[-4000:]}") from None
        if result.returncode != 0:
            raise RuntimeError(result.stdout.decode()[:8000] + result.stderr.decode()[-2000:])
        return result.stdout.decode()

    def timings(self, rows: list[int], *subject: object, off: str = "") -> list[Any]:
        options = ["--device", self.device, "--repeats", self.workload.repeats, "--rows", ",".join(map(str, rows))]
        return list(map(json.loads, self.command(HERE / "timings", *options, *subject, off=off).splitlines()))

    def card(self) -> None:
        if not self.is_real:
            return print("skipped: no card")
        if shutil.which("nvidia-smi"):
            print(self.command("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"), end="")
        self.bandwidth = baselines.bandwidth()
        print(f"measured bandwidth: {self.bandwidth / 1e9:.0f} GB/s")

    def kernels(self) -> None:
        print(self.command(TALLOW, "check", "--device", self.device, *[] if self.is_real else ["--quick"]), end="")

    def serving(self) -> None:
        serving.compare(TALLOW, f"--device {self.device}", MODELS)

    def host_experts(self) -> None:
        serving.compare(TALLOW, f"--device {self.device} --host-experts all", MODELS if self.is_real else MODELS[:1])

    def ranks(self) -> None:
        """A server checks NCCL's sums before it loads, launched and in graphs."""
        gpus = baselines.gpu_count() if self.is_real else 2
        if gpus < 2:
            return print("skipped: it needs two cards, and libnccl.so on the library path")
        for count in sorted({2, gpus}):
            print(f"{count} ranks")
            options = f"--device {self.device} --tensor-parallel {count}"
            serving.compare(TALLOW, options, MODELS if self.is_real else MODELS[-1:])

    def sanitizer(self) -> None:
        if not (self.is_real and shutil.which("compute-sanitizer")):
            return print("skipped: it needs a card, and compute-sanitizer on the path")
        for tool in ["memcheck", "racecheck", "synccheck"]:
            with self.attempt(tool):
                check = [TALLOW, "check", "--quick", "--device", self.device]
                report = self.command("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *check, seconds=60)
                print(f"{tool}: {report.splitlines()[-1]}")

    def products(self) -> None:
        print("Microseconds for each number of rows, and the share of the bandwidth at one row")
        rows = self.workload.product_rows
        for outputs, inputs in self.workload.products:
            copies = WEIGHTS_IN_A_STEP // (outputs * inputs) if self.is_real else 2
            print(f"{f'{outputs} x {inputs}':16}" + "".join(f"{count:>9}" for count in rows))
            table: dict[str, list[Any]] = {}
            timings = self.timings(rows, "product", outputs, inputs, copies)
            with self.attempt("PyTorch"):
                timings += baselines.products(outputs, inputs, copies, rows) if self.is_real else []
            for timing in timings:
                table.setdefault(timing["what"], []).append(timing)
            for what, line in table.items():
                times = "".join(f"{timing['seconds'] * 1e6:9.1f}" for timing in line)
                print(f"  {what:14}{times}{line[0]['bytes'] / line[0]['seconds'] / self.bandwidth:7.0%}")

    def steps(self) -> None:
        for name, crowds in self.workload.models.items():
            with self.attempt(name):
                for timing in self.timings(crowds, "model", HERE / "shapes" / name, self.workload.context):
                    what, rows, seconds = timing["what"], timing["rows"], timing["seconds"]
                    line = f"{name:12} {what:8} {rows:5} rows {seconds * 1e3:8.2f} ms {rows / seconds:8.0f} tokens/s"
                    share = f", {timing['bytes'] / seconds / self.bandwidth:.0%} of the bandwidth"
                    # A step of a mixture reads only some of its weights.
                    print(line + share * (rows == 1 and name.startswith("llama")))

    def races(self) -> None:
        """Every sum has a fixed order, so graphs and overlapping kernels may not change a single token."""
        name, crowds = next(iter(self.workload.models.items()))
        subject = "model", HERE / "shapes" / name, self.workload.context
        fast, plain = (
            [one["tokens"] for one in self.timings(crowds, *subject, off=off)] for off in ("", "graphs,overlap")
        )
        if fast != plain:
            raise RuntimeError(f"{name} draws other tokens without graphs and overlap")
        print(f"{name} draws the same tokens without graphs and overlap")


# The slowest and least certain come last.
PARTS: list[Callable[[Run], None]] = [
    Run.card,
    Run.kernels,
    Run.serving,
    Run.products,
    Run.steps,
    Run.races,
    Run.host_experts,
    Run.ranks,
    Run.sanitizer,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda-emulated tries this script out, on tiny shapes")
    parser.add_argument("--seconds", type=float, default=560, help="the time for all parts together")
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in PARTS], help="besides the card")
    options = parser.parse_args()
    run = Run(options.device, options.seconds)
    for part in PARTS:
        if not options.only or part.__name__ in ["card", *options.only]:
            print(f"\n== {part.__name__}")
            with run.attempt(part.__name__):
                if time.monotonic() > run.deadline:
                    raise RuntimeError("out of time")
                part(run)
    print(f"\nFailed: {', '.join(run.failed)}" if run.failed else "\nNothing failed.")
    sys.exit(bool(run.failed))


if __name__ == "__main__":
    main()
