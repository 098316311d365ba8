"""The benchmark runs, and ends on JSON. Its timings are not tested."""

import json
import subprocess
import sys

from tiny import ROOT


def test_the_benchmark_compares_on_real_rows(tiny, finished):
    flags = f"--prompts 2 --new-tokens 3 --steps 1 --only ours trl-micro4 --model {tiny}".split()
    command = [sys.executable, ROOT / "experiments/bench.py", "--rows", finished / "data/rl.jsonl"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    summary = json.loads(done.stdout.splitlines()[-1])
    assert set(summary["results"]) == {"ours", "trl-micro4"}, done.stdout
    assert summary["seconds"] == summary["results"]["ours"]["seconds"]
