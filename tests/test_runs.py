"""Whole runs: every option, resuming after anything, and refusing what is stale."""

import errno
import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
from naive import needs_cuda
from tiny import ROOT, run_script, script

import train_rl
import train_sft
from config import make_config
from data import SAMPLE, prepare_data
from files import read_json, read_rows, write_json
from run import open_run, read_checkpoint
from simulate import Simulator

# Runs train_rl.py, and dies as it is about to put the named file in place for the nth time.
KILLER = """
import os, pathlib, runpy, signal, sys
name, left, replace = sys.argv[1], int(sys.argv[2]), pathlib.Path.replace
def replace_or_die(self, target):
    global left
    left -= str(target).endswith(name)
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace, sys.argv = replace_or_die, sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def assert_same_results(a, b):
    for name in (
        "sft/checkpoint.safetensors",
        "turing/checkpoint.safetensors",
        "eval/results.json",
    ):
        assert (a / name).read_bytes() == (b / name).read_bytes(), name
    logs = [
        [row | {"seconds": 0} for row in read_rows(out / "turing/metrics.jsonl")] for out in (a, b)
    ]
    assert logs[0] == logs[1]


def test_a_run_leaves_the_promised_files(finished):
    assert {"user_id", "history", "context", "reply"} <= set(
        read_rows(finished / "data/val.jsonl")[0]
    )
    first, second = read_rows(finished / "turing/metrics.jsonl")
    assert (first["step"], second["step"]) == (1, 2) and first["seconds"] > 0
    assert (
        first["kl"] < 1e-9 < second["kl"] and first["malformed"] < 0.5 and -1 < first["reward"] < 1
    )
    written = read_rows(finished / "eval/generations.jsonl")
    assert {row["system"] for row in written} == {"sft", "turing"}
    assert all(
        isinstance(row[key], str)
        for row in written
        for key in ("context", "truth", "reply", "user_id")
    )
    record = read_json(finished / "sft/stage.json")
    assert len(record["models"]) == 2 and record["packages"]["torch"] and record["inputs"]["rows"]
    assert read_json(finished / "run.json") == {"format": 1}


@pytest.mark.parametrize(
    "flags",
    [
        {"domain": "chat", "representation": "persona"},
        {"representation": "history", "reasoning": False},
    ],
)
def test_other_domains_and_representations_run_from_the_command_line(small_run, tmp_path, flags):
    done = run_script("train_rl.py", tmp_path, **small_run | flags)
    assert done.returncode == 0, done.stderr
    assert "fictional" in done.stdout.splitlines()[0] and "--data" in done.stdout.splitlines()[0]
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "persona").exists() == (flags["representation"] == "persona")


def test_the_three_rewards_share_one_sft_start_and_one_table(copy):
    sft = (copy / "sft/checkpoint.safetensors").stat().st_mtime_ns
    for reward in ("sim", "logprob"):
        done = run_script("train_rl.py", copy, reward=reward, steps=2, prompted="base")
        assert done.returncode == 0, done.stderr
        assert read_rows(copy / reward / "metrics.jsonl")[0]["grad_norm"] > 0
    assert set(read_json(copy / "eval/results.json")["systems"]) == {
        "real",
        "base",
        "sft",
        "turing",
        "sim",
        "logprob",
    }
    assert (copy / "sft/checkpoint.safetensors").stat().st_mtime_ns == sft


@needs_cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_gpu_runs_every_stage_and_reward_and_a_cpu_opens_the_result(
    do, small_run, tmp_path, dtype
):
    flags = small_run | dict(device="cuda", dtype=dtype, recompute=True, sft_dropout=0.05)
    prompted = dict(name="prompted", judge=small_run["helper"], controls=0, prompted=["base"])
    for changes in ({}, {"steps": 3}, {"reward": "sim"}, {"reward": "logprob"}, prompted):
        do(train_rl.main, tmp_path, **flags | changes)
    for name, steps in dict(turing=3, sim=2, logprob=2, prompted=2).items():
        log = read_rows(tmp_path / name / "metrics.jsonl")
        assert len(log) == steps and log[0]["kl"] < 1e-7 < max(row["grad_norm"] for row in log)
    assert len(read_json(tmp_path / "eval/results.json")["systems"]) == 7
    assert Simulator(tmp_path, device="cpu").reply("Hello", "Hi")


def test_a_run_killed_in_every_stage_ends_as_an_unbroken_one(do, small_run, finished, tmp_path):
    deaths = [
        ("data/val.jsonl", 1), ("usage.json", 1), ("traces.jsonl", 1),
        ("sft/checkpoint.safetensors", 3),
        ("turing/checkpoint.safetensors", 2), ("generations.jsonl", 1),
    ]  # fmt: skip
    for name, time in deaths:
        command = [
            sys.executable,
            "-c",
            KILLER,
            name,
            str(time),
            *script("train_rl.py", tmp_path, **small_run)[1:],
        ]
        assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -9, name
    do(train_rl.main, tmp_path, **small_run)
    assert_same_results(tmp_path, finished)


@pytest.mark.parametrize("trouble", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_at_any_write_loses_nothing(
    do, small_run, finished, tmp_path, monkeypatch, trouble
):
    allowed, fsync = 0, os.fsync

    def failing(descriptor):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise trouble
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    for attempt in range(1, 20):
        allowed = attempt
        try:
            do(train_rl.main, tmp_path, **small_run)
            break
        except type(trouble):
            assert not list(tmp_path.rglob("*.partial"))
    assert attempt > 5
    assert_same_results(tmp_path, finished)


def test_more_steps_continue_a_run_mid_epoch_and_on_its_boundary(do, copy, tmp_path):
    settings = read_json(copy / "turing/stage.json")["settings"]
    shutil.rmtree(copy / "turing")  # both start anew, in this machine's own dtype
    whole = shutil.copytree(copy, tmp_path / "whole")
    do(train_rl.main, whole, **settings, steps=5)
    for steps in (2, 3, 5, 1):  # 6 rows at 2 a step: 3 steps are an epoch
        do(train_rl.main, copy, **settings, steps=steps)
    assert_same_results(copy, whole)


def test_a_finished_run_is_not_continued_to_the_presets_steps(do, copy, finished):
    path = "turing/checkpoint.safetensors"
    assert read_checkpoint(copy / path)[0]["step"] < make_config().steps
    do(train_rl.main, copy)
    assert (copy / path).read_bytes() == (finished / path).read_bytes()


def test_sft_with_dropout_resumes_exactly(do, small_run, tmp_path, monkeypatch):
    flags, step = small_run | {"sft_dropout": 0.3, "representation": "history"}, train_sft.sft_step
    do(train_sft.prepare_sft, tmp_path / "whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        steps = [step] * 3
        patch.setattr(train_sft, "sft_step", lambda *arguments: steps.pop()(*arguments))
        do(train_sft.prepare_sft, tmp_path / "broken", **flags)
    do(train_sft.prepare_sft, tmp_path / "broken", **flags)
    assert len({path.read_bytes() for path in tmp_path.glob("*/sft/checkpoint.safetensors")}) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 1}, "data was made with --seed 0, not --seed 1.*--out"),
        ({"reasoning": False}, "sft was made with --reasoning, not --no-reasoning"),
        ({"kl": 0.5}, "turing was made with --kl 0.1, not --kl 0.5.*--name"),
        ({"preset": "small"}, "--preset quick"),
    ],
)
def test_a_changed_setting_is_named_and_nothing_is_overwritten(do, copy, finished, flags, message):
    with pytest.raises(ValueError, match=message):
        do(train_rl.main, copy, **flags)
    assert_same_results(copy, finished)


def test_data_is_known_by_its_content(do, copy, tmp_path):
    moved = shutil.copytree(SAMPLE / "reddit", tmp_path / "moved")
    do(prepare_data, copy, data=[str(moved)])
    (moved / "conversations.json").write_text("{}")
    with pytest.raises(ValueError, match="different data"):
        do(prepare_data, copy, data=[str(moved)])
    (copy / "data/rl.jsonl").write_text("")
    with pytest.raises(ValueError, match="different rows"):
        do(train_rl.main, copy)


def test_a_changed_model_is_refused(do, small_run, tiny, tmp_path):
    model = shutil.copytree(small_run["model"], tmp_path / "model")
    do(
        train_sft.prepare_sft,
        tmp_path / "run",
        **small_run | {"model": str(model), "sft_epochs": 0.1},
    )
    shutil.copy(tiny / "model.safetensors", model)
    with pytest.raises(ValueError, match="has changed"):
        Simulator(tmp_path / "run", "sft")


def test_a_later_format_and_a_foreign_folder_are_refused(do, copy):
    write_json(copy / "run.json", {"format": 2})
    with pytest.raises(ValueError, match="later release"):
        do(prepare_data, copy)
    (copy / "run.json").unlink()
    with pytest.raises(ValueError, match="not a run folder"):
        do(prepare_data, copy)


def test_a_second_process_is_refused(copy):
    holder = open_run({"out": str(copy)})
    done = run_script("train_rl.py", copy)
    holder.lock.release()
    assert (
        done.returncode == 1 and "another process" in done.stderr and "Traceback" not in done.stderr
    )


def test_a_non_finite_loss_never_reaches_the_checkpoint(do, copy, monkeypatch):
    monkeypatch.setattr(train_rl.grpo, "kl_estimate", lambda logprobs, _: logprobs * torch.inf)
    with pytest.raises(ValueError, match="not finite"):
        do(train_rl.main, copy, steps=3)
    assert read_checkpoint(copy / "turing/checkpoint.safetensors")[0]["step"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "/no/such/model"}, "neither a folder nor on the hub"),
        ({"data": ["/no/such/data"]}, "not a file"),
        ({"group": 1}, "--group must be at least 2"),
        ({"device": "abacus"}, "--device abacus"),
        ({"judge_url": "http://127.0.0.1/v1"}, "needs --judge MODEL"),
        ({"judge": "m", "judge_url": "http://me:key@127.0.0.1/v1"}, "no key"),
        ({"reward": "logprob", "reasoning": False}, "--reasoning"),
        ({"name": "../elsewhere"}, "plain word"),
        ({"judge": "m", "eval_judge": "m"}, "is a training judge"),
    ],
)
def test_mistakes_are_caught_before_any_long_work(do, small_run, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        do(train_rl.main, tmp_path, **small_run | flags)
    assert not (tmp_path / "data").exists()


TORCHRUN = [
    sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1",
]  # fmt: skip


def test_torchrun_completes_with_one_writer(small_run, finished, tmp_path):
    done = subprocess.run(
        [*TORCHRUN, *script("train_rl.py", tmp_path, **small_run)[1:]],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fictional and its text") == 1 and (tmp_path / "report.html").exists()
    two, one = (read_rows(out / "turing/metrics.jsonl")[0] for out in (tmp_path, finished))
    assert two["tokens"] == one["tokens"] and two["reward"] == pytest.approx(
        one["reward"], abs=0.01
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_outlives_the_run():
    """One that is still running when the interpreter ends aborts the process, now and then."""
    program = """
import pathlib, torch, parallel
parallel.start("cpu")
torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
parallel.wait()
parallel.stop()
print([path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")])
"""
    launch = [*TORCHRUN, "--no-python", sys.executable, "-c", program]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=SAMPLE.parent)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("[") == 2 and "gloo" not in done.stdout


def test_the_paper_preset_has_the_papers_settings():
    expected = dict(
        model="Qwen/Qwen3-8B", helper="Qwen/Qwen3-8B", representation="both", reasoning=True,
        sft_rank=64, sft_alpha=128, sft_dropout=0.05, sft_lr=2e-4, sft_warmup=0.05, sft_batch=128,
        sft_epochs=3, sft_tokens=8192, weight_decay=0.01, max_grad_norm=1, attempts=10,
        group=4, prompts=128, epochs=3, steps=0, lr=1e-5, rank=64, alpha=32, temperature=0.6,
        presence_penalty=0.5, prompt_tokens=12_500, new_tokens=1024, clip_low=0.2, clip_high=0.2,
        lr_halved=0, momentum=0.9,
        kl=1e-3, cap=True, length_band=True, normalise=True, max_reply_words=0, rl_rows=0,
    )  # fmt: skip
    reddit, chat = make_config(preset="paper"), make_config(preset="paper", domain="chat")
    assert expected.items() <= vars(reddit).items() and expected.items() <= vars(chat).items()
    assert (len(reddit.data), reddit.held_out) == (14, ("tifu", "worldnews"))
    assert (reddit.min_conversations, reddit.eval_temperature) == (8, 0.4)
    assert (chat.min_conversations, chat.eval_temperature, chat.test_share) == (6, 0.6, 0.1)
    logprob = dict(kl=0, normalise=False, clip_high=0.28, mask_truncated=True, length_band=False)
    assert logprob.items() <= vars(make_config(preset="paper", reward="logprob")).items()


def test_the_paper_preset_runs_with_a_tiny_qwen3_and_mock_judges(do, small_run, server, tmp_path):
    models = dict(model=small_run["model"], judge_url=server.url, eval_judge_url=server.url)
    sizes = dict(sft_rows=4, rl_rows=6, val_rows=1, test_rows=4, rows_per_user=2)
    do(train_rl.main, tmp_path, preset="paper", data=[str(SAMPLE / "reddit")], **models, **sizes)
    assert len(read_rows(tmp_path / "turing/metrics.jsonl")) == 3
    assert (
        1
        <= read_json(tmp_path / "eval/results.json")["systems"]["turing"]["turing_score"]["mean"][0]
        < 4
    )


@pytest.mark.parametrize(("halved", "shares"), [(2, [1, 2 / 3, 1 / 2]), (0, [1, 1, 1])])
def test_the_rl_rate_follows_the_step_alone(do, small_run, copy, monkeypatch, halved, shares):
    seen, step = [], train_rl.grpo_step

    def watched(policy, optimizer, *rest):
        seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))
        return step(policy, optimizer, *rest)

    monkeypatch.setattr(train_rl, "grpo_step", watched)
    flags = small_run | dict(name="other", lr=0.003, lr_halved=halved, momentum=0.5)
    for steps in (2, 3):
        do(lambda run, steps=steps: train_rl.train(run, steps), copy, **flags)
    assert seen == [(pytest.approx(0.003 * share), 0.5) for share in shares]


def test_the_saved_adapter_is_the_weighted_mean_of_the_steps(do, small_run, copy):
    """Steps 1, 2, 3 weigh 2, 6, 12. Averaging must not change the path, even across a resume."""
    path = []
    for steps in (1, 2, 3):
        for name in ("last", "mean"):
            flags = small_run | dict(name=name, average=name == "mean")
            do(lambda run, steps=steps: train_rl.train(run, steps), copy, **flags)
        path.append(read_checkpoint(copy / "last/checkpoint.safetensors", "adapter")[1])
    assert not any(torch.equal(path[1][key], path[2][key]) for key in path[0] if key.endswith("B"))
    mean = {key: (2 * path[0][key] + 6 * path[1][key] + 12 * path[2][key]) / 20 for key in path[0]}
    saved = read_checkpoint(copy / "mean/checkpoint.safetensors", "adapter")[1]
    torch.testing.assert_close(saved, mean)


# Opens a run, then fills and frees 128 MB again and again, and prints each round's page faults.
FAULTS = """
import resource, sys, torch, run
run.open_run({"out": sys.argv[1], "device": "cpu"})
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [torch.ones(1 << 20) for _ in range(32)]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to")
def test_a_command_reuses_the_memory_that_it_frees(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", FAULTS, tmp_path], cwd=ROOT)
    faults = list(map(int, printed.split()[-12:]))
    assert min(faults[1:]) < faults[0] / 10
