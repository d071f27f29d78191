"""A few seconds of `scripts/soak`."""

import os
import re
import subprocess

from harness import ROOT, binary


def test_a_short_soak():
    command = [ROOT / "scripts/soak", "--seconds", "3", "--clients", "30"]
    report = subprocess.check_output(command, env={"TALLOW_BINARY": binary(), **os.environ}, text=True)
    assert re.search(r"\d+ answers equal to their solo runs", report) and "Nothing was lost" in report
