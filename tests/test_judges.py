"""Prompted judges, local and behind a mock server, and the controls that they must pass."""

import math
import threading
import time
from statistics import fmean

import pytest
import torch
from mock_server import candidates, completion, knowing_judge

import llm_api
import train_rl
from config import make_config
from files import read_json, read_rows
from judge import PromptedJudge
from llm import connect
from llm_base import Question, Style, user
from reward import words
from run import Run
from scoring import check_judge

NAN, KEY = math.nan, "sk-secret-123"
ROW = {"history": [], "context": [{"speaker": "op", "text": "well?"}], "reply": "real"}


def failure(status, **headers):
    return status, {"error": {"message": f"no, {KEY}"}}, {"Retry-After-Ms": "1"} | headers


@pytest.fixture
def api(server, tmp_path):
    def model(**flags):
        return connect(
            Run(make_config(out=str(tmp_path), judge="m", judge_url=server.url, **flags)), "judge"
        )

    return model


def script(server, *answers):
    queue = list(answers)
    server.answer = lambda _: queue.pop(0)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (completion(None), NAN),
        (completion("<think>Rating: 7"), NAN),
        (completion("hmm, Rating: 7", "length"), NAN),
        (completion("Rating: 7</think>I cannot say"), NAN),
        (completion("Rating: 7</think>Rating: 2"), 2),
        (completion("<think>Rating: 7</think>3 typos.\nRating: 2"), 2),
    ],
)
def test_a_rating_or_a_counted_failure_and_never_unfinished_thinking(
    api, server, tmp_path, answer, expected
):
    script(server, answer)
    assert api().rate([["?"]]) == [[pytest.approx(expected, nan_ok=True)]]
    usage = {
        "cached": 0,
        "calls": 1,
        "failures": math.isnan(expected),
        "prompt_tokens": 10,
        "answer_tokens": 2,
    }
    assert read_json(tmp_path / "usage.json") == {"judge: m": usage}


def test_an_always_a_judge_favours_no_reply(api, server):
    server.answer = lambda _: completion("Rating: 1")
    assert PromptedJudge(api(), make_config()).turing([ROW], [["x", "y"]]) == [[4, 4]]


def test_both_candidates_survive_a_huge_history_and_the_persona_is_not_shown(api, server):
    row = ROW | {
        "history": [[{"speaker": "me", "text": "word " * 10**5}]],
        "persona": {"values": "thrift"},
    }
    PromptedJudge(api(), make_config()).turing([row], [["fake"]])
    prompts = [request["messages"][0]["content"] for request in server.requests]
    assert sorted(map(candidates, prompts)) == [["fake", "real"], ["real", "fake"]]
    assert all(len(prompt) < 2000 and "thrift" not in prompt for prompt in prompts)


def test_a_rate_limit_inside_a_200_is_retried(api, server):
    script(server, failure(200), failure(500), completion("Rating: 6"))
    assert api().rate([["?"]]) == [[6]]


def test_retry_after_is_obeyed(api, server, monkeypatch):
    slept, model = [], api()
    monkeypatch.setattr(time, "sleep", slept.append)
    script(server, (429, {}, {"Retry-After": "17"}), completion("Rating: 6"))
    assert model.rate([["?"]]) == [[6]] and 17 in slept


def test_a_401_is_not_retried_and_names_the_variable(api, server):
    script(server, failure(401))
    with pytest.raises(ValueError, match="JUDGE_API_KEY or OPENAI_API_KEY"):
        api().rate([["?"]])
    assert len(server.requests) == 1


def test_one_refused_prompt_is_a_failure_and_not_a_dead_server(api, server):
    server.answer = lambda prompt: failure(400) if prompt == "bad" else completion("Rating: 3")
    assert api().rate([["bad", "good"]]) == [pytest.approx([NAN, 3], nan_ok=True)]


def test_calls_overlap_and_are_paid_for_once(api, server):
    together = threading.Barrier(3, timeout=30)
    server.answer = lambda prompt: completion(f"{together.wait() * 0}{prompt}")
    questions = [Question(user(text)) for text in "abca"]
    for _ in range(2):
        assert api().ask(questions, Style(9)) == ["0a", "0b", "0c", "0a"]
    assert len(server.requests) == 3


def test_api_options_add_and_remove_fields(api, server):
    api(api_options='{"temperature": null, "reasoning_effort": "low"}').check()
    assert (
        "temperature" not in server.requests[0] and server.requests[0]["reasoning_effort"] == "low"
    )


@torch.no_grad()
def test_a_local_rating_is_the_expectation_and_spellings_add_up(tiny, tmp_path):
    model = connect(Run(make_config(out=str(tmp_path), judge=str(tiny), dtype="float32")), "judge")
    chat, encode = model.chat, model.chat.encode
    chat.encode = lambda text: (
        [400 + int(text)] if text[0] == " " else encode(text)
    )  # " 5" as one token
    texts, expected = ["the same start, then one end", "the same start, and another"], []
    for text in texts:
        p = model.model(
            torch.tensor([chat.prompt(user(text), "Rating:")], device=model.model.device)
        )[0, -1].softmax(0)
        mass = {n: p[encode(str(n))[0]] + p[400 + n] for n in range(1, 8)}
        expected.append(float(sum(n * m for n, m in mass.items()) / sum(mass.values())))
    assert model.rate([texts, []]) == [pytest.approx(expected, abs=1e-4), []]


@pytest.mark.parametrize("reward", ["turing", "sim"])
@pytest.mark.parametrize("answer", ["Rating: 6\nScores: 0.9, 0.1", "no idea"])
def test_a_judge_that_always_says_the_same_stops_the_run(
    do, small_run, server, tmp_path, answer, reward
):
    server.answer = lambda _: completion(answer)
    with pytest.raises(ValueError, match="chance.*accuracy 0.50.*--judge fitted"):
        do(train_rl.main, tmp_path, **small_run, reward=reward, judge="m", judge_url=server.url)
    controls = read_json(tmp_path / reward / "controls.json")
    assert controls["failures"] == (answer == "no idea")
    assert controls["first_slot"] in ((0.5,) if answer == "no idea" else (0, 1))
    assert not (tmp_path / "sft").exists()


def test_a_random_local_judge_is_stopped(do, small_run, tiny, tmp_path):
    with pytest.raises(ValueError, match="chance"):
        do(check_judge, tmp_path, **small_run, judge=str(tiny))


def test_training_moves_the_policy_toward_the_judges_preference(do, copy, server):
    def likes_no(prompt):
        a, b = (words(text).count("no") / max(len(words(text)), 1) for text in candidates(prompt))
        return completion(f"Rating: {4 + 3 * (b - a):.2f}")

    server.answer = likes_no
    flags = dict(judge="m", judge_url=server.url, controls=0, steps=16, lr=0.01, kl=0.0, group=8)
    do(train_rl.main, copy, name="liked", cap=False, length_band=False, dtype="float32", **flags)
    written = read_rows(copy / "eval/generations.jsonl")
    share = {
        name: fmean(
            word == "no" for row in written if row["system"] == name for word in words(row["reply"])
        )
        for name in ("sft", "liked")
    }
    assert share["liked"] > share["sft"] + 0.3


def test_a_dead_judge_stops_the_run_which_resumes_exactly_and_leaks_no_key(
    do, copy, server, monkeypatch, capfd
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(llm_api, "RETRIES", 1)
    flags = dict(judge_url=server.url, steps=3, systems=["sft"])
    do(train_rl.main, copy, name="whole", judge="a", **flags)
    calls, server.requests = len(server.requests), []
    server.answer = lambda prompt: (
        knowing_judge(prompt) if len(server.requests) < calls - 5 else failure(503)
    )
    with pytest.raises(ValueError, match="judge 'b' at .* failed") as stopped:
        do(train_rl.main, copy, name="broken", judge="b", **flags)
    assert len(read_rows(copy / "broken/metrics.jsonl")) == 2
    server.answer = knowing_judge
    do(train_rl.main, copy, name="broken", judge="b", **flags)
    assert (copy / "whole/checkpoint.safetensors").read_bytes() == (
        copy / "broken/checkpoint.safetensors"
    ).read_bytes()
    assert "Rating: N" in read_json(copy / "broken/controls.json")["method"]
    assert server.requests[0]["key"] == f"Bearer {KEY}"
    assert KEY not in str(stopped.value) + "".join(capfd.readouterr())
    assert not any(KEY.encode() in path.read_bytes() for path in copy.rglob("*") if path.is_file())
