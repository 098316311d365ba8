"""Show a run's results: a short table for the terminal, and one self-contained report.html."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from files import Row, read_json, read_rows, write
from prompt import clip, show_context
from run import Run

MEASURES = {
    "turing_score": "Turing score (4 is a tie)",
    "similarity": "Similarity",
    "specificity": "Specificity",
    "model_detector": "Model detector (aim 0.5)",
    "style_detector": "Style detector (aim 0.5)",
    "overlap": "Overlap with the real reply",
    "context_gain": "Gain from the context",
    "user_gain": "Gain from own history",
    "words": "Words",
    "words_spread": "Spread of words",
    "diversity": "Distinct bigrams",
    "top_opener": "Commonest opener",
    "copied_history": "Copied from history",
    "copied_context": "Copied from context",
    "malformed": "Malformed",
}
ONLY_IN_REPORT = ("user_gain", "words_spread", "top_opener", "copied_history", "copied_context")
CURVES = {
    "reward": "Reward",
    "judge_accuracy": "Judge accuracy",
    "kl": "KL to SFT",
    "words": "Words",
}


def with_interval(found: list[float] | None, sign: str = "") -> str:
    if not found:
        return "-"
    mean, low, high = (f"{x:{sign}.{1 if abs(found[0]) >= 8 else 3}f}" for x in found)
    return f"{mean} [{low}, {high}]"


def render(template: str, **values: Any) -> str:
    """Everything put into a page is escaped, so users' text stays text."""
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["interval"] = with_interval
    return pages.get_template(template).render(**values)


def measures_in(results: Row) -> dict[str, str]:
    found = {measure for measures in results["systems"].values() for measure in measures}
    return {measure: label for measure, label in MEASURES.items() if measure in found}


def examples(run: Run, rows: list[Row], replies: dict[str, list[str]], count: int) -> list[Row]:
    """Rows at even spacing: nobody picks them."""
    return [
        {
            "context": show_context(rows[at]["context"], run.cfg.context_chars),
            "replies": {system: texts[at] for system, texts in replies.items()},
        }
        for at in range(0, len(rows), max(1, len(rows) // count))[:count]
    ]


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def as_text(run: Run, results: Row, rows: list[Row], replies: dict[str, list[str]]) -> str:
    def shown(label: str, text: str) -> str:
        return f"  {label:<8} {' '.join(clip(printable(text), 200).split())}"

    lines = []
    for example in examples(run, rows, replies, 3):
        lines += ["", shown("context", example["context"])]
        lines += [shown(system, reply) for system, reply in example["replies"].items()]
    systems = results["systems"]
    table = [["", *systems]]
    for measure, label in measures_in(results).items():
        if measure not in ONLY_IN_REPORT:
            means = (found.get(measure, {}).get("mean") for found in systems.values())
            table.append([label, *map(with_interval, means)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += [
        "",
        f"{results['rows']} held-out rows of {results['users']} users, with 95% intervals",
    ]
    lines += ["  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table]
    return "\n".join(lines + results["notes"])


def curve(history: list[Row], metric: str) -> Row | None:
    """A metric's points on a 100 by 100 canvas, each step's and a running mean's."""
    points = [(row["step"], row[metric]) for row in history if row.get(metric) is not None]
    if not points:
        return None
    values, last = [value for _, value in points], points[-1][0]
    low, high, reach = min(values), max(values), len(points) // 12
    windows = (values[max(0, at - reach) : at + reach + 1] for at in range(len(values)))

    def path(heights: list[float]) -> str:
        xs = (100 * (step - 1) / max(last - 1, 1) for step, _ in points)
        ys = (100 * (high - height) / (high - low or 1) for height in heights)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))

    smooth = path([sum(window) / len(window) for window in windows])
    return {"raw": path(values), "smooth": smooth, "low": low, "high": high, "steps": last}


def curves(history: list[Row]) -> dict[str, Row]:
    return {label: found for metric, label in CURVES.items() if (found := curve(history, metric))}


def write_page(run: Run, results: Row, rows: list[Row], replies: dict[str, list[str]]) -> Path:
    policies = {}
    for name in run.policies()[1:]:  # the first is SFT
        history, group = read_rows(run.out / name / "metrics.jsonl"), run.out / name / "group.json"
        policies[name] = {
            "curves": curves(history),
            "group": read_json(group) if group.exists() else None,
        }
    page = render(
        "report.html",
        cfg=run.cfg,
        results=results,
        measures=measures_in(results),
        policies=policies,
        examples=examples(run, rows, replies, 12),
    )
    path = run.out / ("report.html" if results["split"] == "test" else "eval_val/report.html")
    write(path, page)
    return path
