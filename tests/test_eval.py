"""Measures, intervals, the evaluation judge, and the two pages in a real browser."""

import json
import math
import shutil
from statistics import fmean

import pytest
import torch
from mock_server import completion
from publish import publish
from tiny import run_script

import human_test
import report
from eval import evaluate, summarise
from files import read_json, read_rows, write_json
from metrics import detect, interval, text_measures
from run import Run, settings_for

HOSTILE = '</script><img src=x onerror="document.title=1"> {{ 7 * 7 }}'


def test_intervals_resample_users_and_not_rows():
    assert interval([0.0] * 500 + [1.0] * 500, ["a"] * 500 + ["b"] * 500) == [0.5, 0, 1]
    _, low, high = interval([0.0, 1.0] * 200, list(map(str, range(400))))
    assert (low, high) == pytest.approx((0.451, 0.549), abs=0.01)
    assert (
        interval([math.nan, 2.0], ["a", "b"]) == [2, 2, 2] and interval([math.nan], ["a"]) is None
    )


def test_differences_from_sft_are_paired():
    table = {"sft": {"m": [1.0, 50.0, 9.0]}, "turing": {"m": [2.0, 51.0, 10.0]}}
    assert summarise(table, ["a", "b", "c"])["turing"]["m"]["minus_sft"] == [1, 1, 1]


def test_a_detector_finds_a_shared_tell_but_cannot_memorise_a_user():
    users, usable = [str(row // 4) for row in range(400)], [True] * 400
    private = torch.randn(100, 300).repeat_interleave(4, dim=0)
    assert 0.35 < fmean(detect(private, 0, users, usable)) < 0.65
    assert fmean(detect(private + 0.5, 0, users, usable)) > 0.95
    assert detect(torch.zeros(3, 2), 0, ["a", "b", "c"], [True, True, False]) == [0.5, 0.5, 1]


def test_text_measures_worked_by_hand():
    turns = [{"speaker": "me", "text": "a b c d e"}]
    rows = [{"history": [turns], "context": [], "reply": "a b"}] * 2
    assert text_measures(rows, ["a b c d e f", "a b"]) == {
        "overlap": [0.5, 1],
        "words": [6, 2],
        "words_spread": [2, 2],
        "diversity": [0.9, 0.5],
        "top_opener": [1, 1],
        "copied_history": [0.5, 0],
        "copied_context": [0, 0],
    }


def test_judged_scores_and_an_api_baseline_are_paid_for_once(do, copy, server):
    flags = dict(
        eval_judge="j", eval_judge_url=server.url, prompted=["big"], prompted_url=server.url
    )
    do(evaluate, copy, **flags)
    calls, scores = (
        len(server.requests),
        read_json(copy / "eval/results.json")["systems"]["prompted big"],
    )
    assert scores["specificity"]["mean"] == pytest.approx([0.4] * 3)
    assert 1 <= scores["turing_score"]["mean"][0] < 2.6 and scores["similarity"]["mean"][0] < 0.5
    assert scores["words"]["mean"][0] == 4
    do(evaluate, copy, **flags)
    assert len(server.requests) == calls


def test_scores_from_a_judge_that_fails_its_controls_are_withheld(do, copy, server, capsys):
    server.answer = lambda _: completion("Rating: 7\nScores: 1, 1")
    do(evaluate, copy, eval_judge="j", eval_judge_url=server.url)
    scores = read_json(copy / "eval/results.json")["systems"]["turing"]
    assert not {"turing_score", "similarity", "specificity"} & set(scores)
    assert (
        "Withheld" in capsys.readouterr().out and "Withheld" in (copy / "report.html").read_text()
    )


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture
def hostile(copy):
    """A run, and rows and replies that are full of markup."""
    rows = []
    for n in range(6):
        turns = [{"speaker": "op", "text": f"{n} {HOSTILE}"}]
        rows.append(
            {"user_id": f"u{n}", "history": [turns], "context": turns, "reply": f"one {HOSTILE}"}
        )
    replies = {"real": [row["reply"] for row in rows], "sft": ["two"] * 6, "turing": ["three"] * 6}
    return Run(settings_for({"out": str(copy)})), rows, replies


def test_the_report_shows_a_step_and_keeps_text_as_text(page, hostile, copy):
    run, rows, replies = hostile
    page.goto(report.write_page(run, read_json(copy / "eval/results.json"), rows, replies).as_uri())
    assert page.locator("polyline").count() == 2 * 4 and page.locator("img, script").count() == 0
    assert page.locator("table").nth(1).locator("tr").count() == 1 + 4
    assert f"one {HOSTILE}" in page.inner_text("body")


def test_the_human_test_from_keys_to_win_rates(page, hostile, copy, tmp_path):
    run, rows, replies = hostile
    human_test.write_page(run, copy / "eval", rows, replies)
    source = (copy / "eval/human_test.html").read_text()
    assert "sft" not in source and "turing" not in source and '"real"' not in source
    page.goto((copy / "eval/human_test.html").as_uri())
    pressed = []
    for _ in rows:  # always fooled by "three", never by "two"
        shown = [page.inner_text(f"#{slot} .text") for slot in "AB"]
        pressed.append("ab"[shown.index("three" if "three" in shown else f"one {HOSTILE}")])
        page.keyboard.press(pressed[-1])
        page.reload()
    assert set(pressed) == {"a", "b"} and page.locator("img").count() == 0
    with page.expect_download() as saving:
        page.keyboard.press("s")
    saving.value.save_as(path := tmp_path / "answers.json")
    done = run_script("eval.py", copy, "--answers", path, path)
    assert "1.000 [1.000, 1.000]  of 3" in done.stdout, done.stderr
    assert read_json(copy / "eval/human_results.json")["sft"] == {
        "win_rate": [0, 0, 0],
        "answers": 3,
    }


def test_several_raters_add_up_and_a_strangers_file_is_refused(copy, tmp_path):
    (key,) = (copy / "eval/human_keys").iterdir()
    real, files = [pair["real"] for pair in read_json(key)], [tmp_path / "a", tmp_path / "b"]
    for file, choices in zip(files, (real, ["A" if r == "B" else "B" for r in real]), strict=True):
        file.write_text(
            json.dumps({"test": key.stem, "rater": file.name, "choices": choices}), "utf-8-sig"
        )
    assert "0.500 [0.500, 0.500]" in human_test.win_rates(copy / "eval", files)
    write_json(files[0], {"test": "other", "rater": "a", "choices": real})
    with pytest.raises(ValueError, match="a: it answers a test that was not made"):
        human_test.win_rates(copy / "eval", files)


def test_validation_rows_are_evaluated_apart_from_the_test_rows(do, copy, finished):
    do(evaluate, copy, split="val", systems=["sft"], sft_temperature=0.5)
    assert read_json(copy / "eval_val/results.json")["temperature"] == {"sft": 0.5}
    users = {row["user_id"] for row in read_rows(copy / "eval_val/generations.jsonl")}
    assert users == {row["user_id"] for row in read_rows(copy / "data/val.jsonl")}
    assert (copy / "report.html").read_bytes() == (finished / "report.html").read_bytes()


def test_what_is_published_holds_no_users_text(finished, tmp_path):
    assert "| turing − sft |" in publish(finished, tmp_path)
    published = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "model_detector" in published and "<polyline" in published
    assert not any(
        row["truth"] in published for row in read_rows(finished / "eval/generations.jsonl")
    )
