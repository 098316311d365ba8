"""Copy a run's aggregate results, which hold no user's text, and draw its learning curves.

    python experiments/publish.py runs/small experiments/results/reddit-small

Prints the means, and the paired differences from SFT, as Markdown tables.
"""

import argparse
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from files import Row, read_json, read_rows, write
from report import curves, measures_in, render, with_interval

OUTSIDE = {
    "outside_detector": "GPT-2 detector (aim 0.5)",
    "truth_cosine": "Cosine to the real reply",
    "context_cosine": "Cosine to the context",
}


def markdown(systems: dict[str, Row], labels: dict[str, str], entry: str, sign: str = "") -> str:
    table = [["", *systems], ["---"] * (1 + len(systems))]
    for measure, label in labels.items():
        cells = (found.get(measure, {}).get(entry) for found in systems.values())
        table.append([label, *(with_interval(cell, sign) for cell in cells)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def publish(run: Path, target: Path, split: str = "test") -> str:
    source = run / ("eval" if split == "test" else "eval_val")
    results = read_json(source / "results.json")
    target.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source / "results.json", target / "results.json")
    systems, labels = results["systems"], measures_in(results)
    if (outside := source / "outside.json").exists():
        if outside.stat().st_mtime < (source / "generations.jsonl").stat().st_mtime:
            raise ValueError(f"{outside} is older than the replies: run outside_check.py again")
        shutil.copyfile(outside, target / "outside.json")
        systems = {name: systems[name] | x for name, x in read_json(outside)["systems"].items()}
        labels = OUTSIDE | labels
    trained = [name for name in results["steps"] if name != "sft"]
    for name in trained:
        shutil.copyfile(run / name / "metrics.jsonl", target / f"{name}-metrics.jsonl")
        history = read_rows(run / name / "metrics.jsonl")
        write(target / f"{name}-curves.svg", render("curves.svg", curves=curves(history)))
    paired = {f"{name} − sft": systems[name] for name in trained}
    return f"{markdown(systems, labels, 'mean')}\n\n{markdown(paired, labels, 'minus_sft', '+')}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--split", choices=("test", "val"), default="test")
    print(publish(**vars(parser.parse_args())))
