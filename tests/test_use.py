"""Using a trained policy: the simulator, the export, and the installed command."""

import os
import subprocess
import sys
import zipfile

import peft
import pytest
import torch
import transformers
from naive import random_ids
from safetensors.torch import load_file
from tiny import ROOT, as_flags, run_script

from cli import SCRIPTS
from export import export
from files import read_json, read_rows
from model import load_model
from simulate import Simulator, batch


def test_a_reply_is_seeded_and_has_no_reasoning(finished):
    row = read_rows(finished / "data/test.jsonl")[0]
    given = (
        row["context"],
        row["history"],
        read_rows(finished / "persona/personas.jsonl")[0]["persona"],
    )
    simulators = [Simulator(finished, seed=seed) for seed in (1, 1, 2)]
    a, same, other = ([s.reply(*given) for _ in range(4)] for s in simulators)
    assert a == same != other and len(set(a)) > 1
    assert all(reply and not reply.startswith("Thought") for reply in a)


def test_text_turns_and_messages_are_the_same_input(finished):
    as_row = Simulator(finished).as_row
    turns = {
        "context": [{"speaker": "OP", "text": "Hi"}],
        "history": [[{"role": "User", "content": "yo"}]],
    }
    assert as_row(turns) == as_row({"context": "Hi", "history": "yo"})


def test_a_batch_is_marked_as_simulated_and_never_overwrites(finished, tmp_path):
    flags = ["--input", finished / "data/test.jsonl", "--output", tmp_path / "out.jsonl"]
    assert run_script("simulate.py", finished, *flags).returncode == 0
    for row, given in zip(read_rows(flags[3]), read_rows(flags[1]), strict=True):
        assert row["simulated"] is True and row["truth"] == given["reply"] != row["reply"]
    assert "exists" in run_script("simulate.py", finished, *flags).stderr


def test_a_bad_batch_row_and_a_missing_policy_are_named(finished, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"context": "a"}\n{"contxt": "b"}')
    with pytest.raises(ValueError, match="in.jsonl, line 2: .*context"):
        batch(Simulator(finished), tmp_path / "in.jsonl")
    with pytest.raises(ValueError, match="no trained policy 'sim'.*sft, turing"):
        Simulator(finished, "sim")


def test_an_interactive_chat(finished):
    done = run_script("simulate.py", finished, "--interactive", stdin="hello\nand?\n")
    assert done.returncode == 0 and done.stdout.count("simulated: ") == 2


def test_a_conversation_with_an_assistant_behind_a_url(finished, server, tmp_path):
    flags = dict(
        assistant="m", assistant_url=server.url, context="hi", turns=2, output=tmp_path / "o"
    )
    assert run_script("simulate.py", finished, **flags).returncode == 0
    (saved,) = read_rows(tmp_path / "o")
    assert [m["role"] for m in saved["messages"]] == ["user", "assistant"] * 2 and saved[
        "simulated"
    ]
    assert server.requests[-1]["messages"] == saved["messages"][:3]


@pytest.mark.parametrize("name", ["sft", "turing"])
@torch.no_grad()
def test_both_exports_give_the_trained_policys_logits(finished, small_run, tmp_path, name):
    target, ids = export(finished, name, tmp_path / "export"), torch.tensor([random_ids(30)])
    logits = {
        n: Simulator(finished, n, dtype="float32", device="cpu").model(ids)
        for n in ("sft", "turing")
    }
    expected, (other,) = logits.pop(name), logits.values()
    for different in (other, load_model(small_run["model"], "float32", "cpu")(ids)):
        assert (expected - different).abs().max() > 0.01
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.PeftModel.from_pretrained(load(small_run["model"]), target / "adapter")
    for model in (load(target / "merged"), adapted):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    messages = read_json(target / "merged/prompt_format.json")["messages"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(target / "merged")
    assert "<the message to answer>" in tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_does_not_load_torch(name):
    command = [sys.executable, "-X", "importtime", ROOT / f"{name}.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage:" in done.stdout and "config" in imported and "torch" not in imported


def test_the_wheel_keeps_to_one_folder_and_gives_the_same_run(small_run, finished, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "-q"], tmp_path / "site"
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"turing_rl"}
    # transformers holds the tests to tokenizers 0.23, but a user without it gets 1.0.
    packages = [wheel, "tokenizers>=1", "--constraint", ROOT / "requirements.txt"]
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *packages], check=True)
    elsewhere = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    subprocess.run(
        [site / "bin/turing-rl", "train_rl", "--domain", "reddit", *as_flags(small_run)],
        **elsewhere,
    )
    made = tmp_path / "runs/reddit"
    assert read_json(made / "turing/stage.json")["packages"]["tokenizers"].startswith("1.")
    assert read_json(made / "eval/results.json")["steps"]["turing"] == 2
    ours, theirs = (load_file(out / "turing/checkpoint.safetensors") for out in (made, finished))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
