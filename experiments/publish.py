"""Copy a run's aggregate results, which hold no user's text, and draw its learning curves.

    python experiments/publish.py runs/small experiments/results/reddit-small

Prints the comparison table as Markdown.
"""

import argparse
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from files import read_json, read_rows, write
from report import curves, measures_in, render, with_interval


def publish(run: Path, target: Path, split: str = "test") -> str:
    source = run / ("eval" if split == "test" else "eval_val") / "results.json"
    results = read_json(source)
    target.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target / "results.json")
    trained = [name for name in results["steps"] if name != "sft"]
    for name in trained:
        shutil.copyfile(run / name / "metrics.jsonl", target / f"{name}-metrics.jsonl")
        history = read_rows(run / name / "metrics.jsonl")
        write(target / f"{name}-curves.svg", render("curves.svg", curves=curves(history)))
    systems = results["systems"]
    table = [["", *systems, *(f"{name} − sft" for name in trained)]]
    table.append(["---"] * len(table[0]))
    for measure, label in measures_in(results).items():
        means = [with_interval(found.get(measure, {}).get("mean")) for found in systems.values()]
        gaps = [with_interval(systems[name][measure]["minus_sft"], "+") for name in trained]
        table.append([label, *means, *gaps])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--split", choices=("test", "val"), default="test")
    print(publish(**vars(parser.parse_args())))
