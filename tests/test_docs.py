"""Run what the README and docs show, at a tiny size.

`bash` and `python` blocks run. An `sh` block needs the network, a GPU, a rater or an install: its
scripts must at least accept its flags.
"""

import gc
import re
import runpy
import shlex
import sys
from importlib import import_module
from operator import attrgetter

import pytest
from tiny import ROOT, as_flags

from chat_corpus import ChatLog
from config import SETTINGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAGES = ("data.py", "persona.py", "train_sft.py", "train_rl.py")


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "bash|python")], ids=lambda p: p.name
)
def test_commands_and_snippets_run(page, copy, small_run, server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.name != "runs.md":  # the others take it that the README's run has been made
        (tmp_path / "runs").mkdir()
        copy.rename(tmp_path / "runs/reddit")
    monkeypatch.setattr("builtins.input", lambda _: "")
    for language, text in blocks(page, "bash|python"):
        if language == "python":
            exec(text, {})
            continue
        for line in text.replace("$URL", server.url).replace("$", "").splitlines():
            python, name, *flags = shlex.split(line)
            assert python == "python"
            monkeypatch.setattr(
                sys, "argv", [name, *(as_flags(small_run) if name in STAGES else []), *flags]
            )
            runpy.run_path(str(ROOT / name), run_name="__main__")
            gc.collect()  # as the end of a process would, this frees the lock
            assert capsys.readouterr().out or name == "simulate.py" and "--output" in flags, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_functions_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    scripts = "".join(
        path.read_text() for path in [*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")]
    )
    for flag in set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text)) - {
        "help",
        "nproc-per-node",
    }:
        assert flag.replace("-", "_") in SETTINGS or f'"--{flag}"' in scripts, flag
    for module, name in re.findall(r"`(\w+)\.(?!py`|json|html|sqlite)([\w.]+)`", text):
        if (ROOT / f"{module}.py").exists():
            assert attrgetter(name)(import_module(module))


def test_the_documented_chat_line_is_read(tmp_path):
    (tmp_path / "log").write_text(blocks(ROOT / "docs/data.md", "json")[0][1])
    log = ChatLog()
    log.add(tmp_path / "log")
    assert log.conversations("ann")[0].targets == [2]
