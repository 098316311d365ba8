"""Compare every system in a run folder on the same held-out rows.

    python eval.py --domain reddit
    python eval.py --domain reddit --answers answers-1.json answers-2.json   # the human test

The training judge's own score is no evidence, so nothing here uses it.
"""

import math
from pathlib import Path

lazy import numpy as np
lazy from safetensors.torch import load, save
lazy from torch import Tensor

from cache import Cache
from config import SETTINGS
from files import Row, digest, write_json, write_rows
from run import Run, make_parser, open_run, plainly, read_record
lazy import human_test
lazy import report
lazy from data import prepare_data
lazy from features import STATISTICS, Reader
lazy from generate import generate, temperature_of
lazy from judge import PromptedJudge, summary, try_controls
lazy from llm import check_reachable, connect
lazy from metrics import HASHED, detect, interval, read_replies, surface_features, text_measures
lazy from prompt import Output, transcript
lazy from training import sft_finished, steps_done

type Replies = dict[str, list[str]]  # for each system, a reply to each row; "real" is one of them
type Table = dict[str, dict[str, list[float]]]  # for each system and measure, a number for each row


def training_judges(run: Run) -> dict[str, set[str]]:
    """The models that the folder's policies were, or are about to be, trained against."""
    judges: dict[str, set[str]] = {"prompted": set(), "fitted": set()}
    for settings in [read_record(run.out, name)["settings"] for name in run.policies()] + [
        vars(run.cfg)
    ]:
        if settings.get("judge", "fitted") != "fitted":
            judges["prompted"].add(settings["judge"])
        elif settings.get("reward") == "turing":
            judges["fitted"].add(settings["reader"] or run.cfg.helper)
    return judges


def check_evaluators(run: Run) -> None:
    cfg = run.cfg
    if cfg.eval_judge in set.union(*training_judges(run).values()):
        raise ValueError(f"--eval-judge {cfg.eval_judge} is a training judge here: choose another")
    if cfg.eval_judge:
        check_reachable(run, "eval_judge")
    for name in set(cfg.prompted) - {"base"}:
        check_reachable(run, "prompted", name)
    run.folder(cfg.detector or cfg.model)


def readings(run: Run, rows: list[Row], replies: Replies) -> dict[str, dict[str, Tensor]]:
    """What the detector's frozen model makes of each system's replies, made once and kept."""
    name, cache = run.cfg.detector or run.cfg.model, Cache(run.out)
    basis = digest(run.revisions[name], rows, run.cfg.history_chars, run.cfg.context_chars)
    keys = {system: digest(basis, texts) for system, texts in replies.items()}
    known = cache.get(list(keys.values()))
    if missing := [system for system in replies if keys[system] not in known]:
        groups = list(zip(*(replies[system] for system in missing), strict=True))
        found = read_replies(Reader(run, name), rows, groups)
        for at, system in enumerate(missing):
            known[keys[system]] = save(
                {what: x[:, at].clone().contiguous() for what, x in found.items()}
            )
        cache.put({keys[system]: known[keys[system]] for system in missing})
    return {system: load(known[key]) for system, key in keys.items()}


def free_measures(run: Run, rows: list[Row], replies: Replies) -> Table:
    users, read = [row["user_id"] for row in rows], readings(run, rows, replies)
    real_surface = surface_features(rows, replies["real"])
    table: Table = {}
    for system, texts in replies.items():
        usable, table[system] = [bool(text) for text in texts], {}
        if system != "real":
            gaps = read["real"]["features"] - read[system]["features"]
            table[system]["model_detector"] = detect(gaps, gaps.size(1) - STATISTICS, users, usable)
            gaps = real_surface - surface_features(rows, texts)
            table[system]["style_detector"] = detect(gaps, HASHED, users, usable)
        for gain in ("context_gain", "user_gain"):
            table[system][gain] = np.where(usable, read[system][gain], math.nan).tolist()
        table[system] |= text_measures(rows, texts)
    del table["real"]["overlap"]
    return table


def judged_measures(run: Run, rows: list[Row], replies: Replies, notes: list[str]) -> Table:
    """The paper's three scores, each only if the judge passes the controls for it."""
    judge = PromptedJudge(connect(run, "eval_judge"), run.cfg)
    measures = {
        "turing": {"turing_score": (judge.turing, 1.0), "specificity": (judge.specificity, 0.0)},
        "sim": {"similarity": (judge.similarity, 0.0)},
    }
    table: Table = {system: {} for system in replies if system != "real"}
    for kind, prompts in measures.items():
        if not run.cfg.controls:
            notes.append(f"Untested, since --controls is 0: {', '.join(prompts)}.")
        else:
            controls = try_controls(judge, kind, run.rows("rl"))
            verb = "Shown" if controls["passed"] else "Withheld"
            notes.append(f"{verb}: {', '.join(prompts)}. The evaluation judge {summary(controls)}.")
            if not controls["passed"]:
                continue
        for measure, (ask, lowest) in prompts.items():
            for system in table:
                scores = ask(rows, [[reply] if reply else [] for reply in replies[system]])
                table[system][measure] = values = [(found or [lowest])[0] for found in scores]
                if failed := sum(map(math.isnan, values)):
                    notes.append(f"The judge failed on {failed} rows of {system}'s {measure}.")
    return table


def summarise(table: Table, users: list[str]) -> dict[str, Row]:
    """Each mean with its interval, and its paired difference from SFT."""
    results: dict[str, Row] = {}
    for system, measures in table.items():
        results[system] = {}
        for measure, values in measures.items():
            results[system][measure] = entry = {"mean": interval(values, users)}
            if system not in ("sft", "real") and "sft" in table:
                entry["minus_sft"] = interval(
                    np.subtract(values, table["sft"][measure]).tolist(), users
                )
    return results


def generation_rows(rows: list[Row], outputs: dict[str, list[Output]]) -> list[Row]:
    return [
        {"system": system, "user_id": row["user_id"], "context": transcript(row["context"])}
        | {"truth": row["reply"], "simulated": True}
        | output._asdict()
        for system, written in outputs.items()
        for row, output in zip(rows, written, strict=True)
    ]


def evaluate(run: Run) -> None:
    cfg = run.cfg
    if not sft_finished(run):
        raise ValueError(f"{run.out} has no trained policy yet: run train_rl.py or train_sft.py")
    if not (rows := run.rows(cfg.split)):
        raise ValueError(f"{run.out} has no {cfg.split} rows")
    check_evaluators(run)
    folder, users = folder_of(run), [row["user_id"] for row in rows]
    outputs = generate(run, rows)
    write_rows(folder / "generations.jsonl", generation_rows(rows, outputs))
    replies = {"real": [row["reply"] for row in rows]}
    replies |= {system: [output.reply for output in written] for system, written in outputs.items()}

    table = free_measures(run, rows, replies)
    notes: list[str] = []
    for system, written in outputs.items():
        table[system]["malformed"] = [float(not output.well_formed) for output in written]
    if cfg.eval_judge:
        for system, measures in judged_measures(run, rows, replies, notes).items():
            table[system] = measures | table[system]
    if (cfg.detector or cfg.model) in set.union(*training_judges(run).values()):
        notes.append("The model detector shares its model with a training judge: set --detector.")
    if not cfg.data:
        notes.append(
            "The bundled sample is fictional and model-written: its 'real' replies are too."
        )
    results = {
        "split": cfg.split,
        "rows": len(rows),
        "users": len(set(users)),
        "max_reply_words": cfg.max_reply_words,
        "detector": cfg.detector or cfg.model,
        "eval_judge": cfg.eval_judge,
        "steps": {name: steps_done(run, name) for name in run.policies() if name in outputs},
        "temperature": {name: temperature_of(run, name) for name in outputs},
        "notes": notes,
        "systems": summarise(table, users),
    }
    write_json(folder / "results.json", results)
    human_test.write_page(run, folder, rows, replies)
    page = report.write_page(run, results, rows, replies)
    print(report.as_text(run, results, rows, replies))
    print(f"\nReport:     {page}\nHuman test: {folder / 'human_test.html'}\nAll files:  {run.out}")


def folder_of(run: Run) -> Path:
    return run.out / ("eval" if run.cfg.split == "test" else "eval_val")


def main() -> None:
    parser = make_parser(__doc__, list(SETTINGS))
    parser.add_argument("--answers", nargs="+", type=Path, help="score the human test's files")
    flags = vars(parser.parse_args())
    answers = flags.pop("answers")
    run = open_run(flags)
    if answers:
        print(human_test.win_rates(folder_of(run), answers))
    else:
        if "data" in flags:
            prepare_data(run)  # refuses data that the run was not made from
        evaluate(run)


if __name__ == "__main__":
    plainly(main)
