"""The human Turing test: a blind page of pairs, and win rates from the answers that it saves."""

import random
from pathlib import Path

from files import Row, digest, located, read_json, seed_of, write, write_json
from metrics import interval
from prompt import show_context, show_history
from report import render, with_interval
from run import Run


def write_page(run: Run, folder: Path, rows: list[Row], replies: dict[str, list[str]]) -> None:
    """The systems take turns. The key is a file of its own, named after the page."""
    cfg, rng = run.cfg, random.Random(seed_of(run.cfg.seed, replies))
    systems = [system for system in replies if system != "real"]
    pairs: list[Row] = []
    key, seen = [], set()
    for at in rng.sample(range(len(rows)), len(rows)):
        row, system = rows[at], systems[len(pairs) % len(systems)]
        # One pair from a conversation: another's context could show this one's real reply.
        opening = digest(
            [turn["text"] for turn in row["context"][: 1 if cfg.domain == "reddit" else 2]]
        )
        if opening in seen or not all(texts[at] for texts in replies.values()):
            continue
        seen.add(opening)
        real = rng.choice("AB")
        shown = [" ".join(text.split()) for text in (row["reply"], replies[system][at])]
        pairs.append({
            "history": show_history(row["history"], max(cfg.history_chars, 2000)),
            "context": show_context(row["context"], max(cfg.context_chars, 2000)),
            "replies": shown if real == "A" else shown[::-1],
        })  # fmt: skip
        key.append({"system": system, "user_id": row["user_id"], "real": real})
        if len(pairs) == cfg.human_pairs:
            break
    test = digest(pairs)[:12]
    write_json(folder / "human_keys" / f"{test}.json", key)
    write(folder / "human_test.html", render("human_test.html", test=test, pairs=pairs))


def read_answers(folder: Path, path: Path) -> tuple[tuple[str, str], list[Row]]:
    """Which test and rater a file is from, and each answered pair's key with who won it."""
    saved = read_json(path)
    with located(path):
        if not isinstance(saved, dict) or not isinstance(saved["choices"], list):
            raise ValueError("not a file saved by the human test's page")
        keys = {file.stem: file for file in (folder / "human_keys").glob("*.json")}
        if str(saved["test"]) not in keys:
            raise ValueError(f"it answers a test that was not made in {folder}")
        key, choices = read_json(keys[str(saved["test"])]), saved["choices"]
        if len(choices) != len(key) or any(choice not in ("A", "B", None) for choice in choices):
            raise ValueError(f'expected {len(key)} choices, each "A", "B" or null')
        answered = [(pair, choice) for pair, choice in zip(key, choices, strict=True) if choice]
        won = [pair | {"won": choice != pair["real"]} for pair, choice in answered]
        return (str(saved["test"]), str(saved["rater"])), won


def win_rates(folder: Path, paths: list[Path]) -> str:
    """How often people took each system's reply for the real one; 0.5 is indistinguishable."""
    raters: dict[tuple[str, str], list[Row]] = {}
    for path in paths:
        rater, answers = read_answers(folder, path)
        raters[rater] = max(answers, raters.get(rater, []), key=len)  # they may have saved twice
    results, lines = {}, [f"Win rates from {len(raters)} raters, with 95% intervals over users"]
    answers = [answer for saved in raters.values() for answer in saved]
    for system in sorted({answer["system"] for answer in answers}):
        own = [answer for answer in answers if answer["system"] == system]
        rate = interval([answer["won"] for answer in own], [answer["user_id"] for answer in own])
        results[system] = {"win_rate": rate, "answers": len(own)}
        lines.append(f"  {system:<12}{with_interval(rate)}  of {len(own)} answers")
    write_json(folder / "human_results.json", results)
    return "\n".join(lines)
