"""Time every stage of a run through its own command, at a multiple of the quick preset's size.

    python experiments/bench_commands.py --data CORPUS --scale 10

SFT makes one pass over its rows, and each kind of RL takes one step. The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from config import Config
from files import read_rows

REWARDS = {
    "turing": ["--reward", "turing"],
    "sim": ["--reward", "sim"],
    "logprob": ["--reward", "logprob"],
    "prompted": ["--reward", "turing", "--judge", Config.helper, "--controls", "0"],
}


def measure(script: str, *flags: str) -> dict[str, float]:
    """A command's seconds, start-up included, and its peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, ROOT / script, *flags], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{script} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": round(time.perf_counter() - started, 1), "peak_gb": round(peak / 1e9, 2)}


def in_steps(stage: Path) -> dict[str, float]:
    return {"in_steps": round(sum(row["seconds"] for row in read_rows(stage / "metrics.jsonl")), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a corpus with enough users")
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    sizes = [
        f"--{split}-rows={getattr(Config, f'{split}_rows') * args.scale}"
        for split in ("sft", "rl", "test")
    ]
    with tempfile.TemporaryDirectory() as folder:
        out = f"--out={folder}"
        results = {
            "help": measure("train_rl.py", "--help"),
            "data": measure("data.py", out, f"--data={args.data}", *sizes),
            "personas": measure("persona.py", out),
            "sft": measure("train_sft.py", out, "--sft-epochs=1") | in_steps(Path(folder, "sft")),
        }
        for name, flags in REWARDS.items():
            step = [f"--name={name}", "--steps=1", f"--prompts={Config.prompts * args.scale}"]
            brief = ["--split=val", f"--systems={name}"]  # train_rl.py ends with an evaluation
            results[name] = measure("train_rl.py", out, *flags, *step, *brief)
            results[name] |= in_steps(Path(folder, name))
        results["eval"] = measure("eval.py", out, "--systems", "sft", "turing")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
