import shutil

import pytest
import torch
from hypothesis import settings
from mock_server import Server
from tiny import SETTINGS, teach_format, write_checkpoint

import train_rl
from run import open_run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny products only lose by threading


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Qwen3."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def small_run(tmp_path_factory, tiny):
    """Settings for a whole run, whose policy has seen enough text to be taught the format."""
    policy = teach_format(write_checkpoint(tmp_path_factory.mktemp("policy"), seed=1))
    return SETTINGS | {"model": str(policy), "helper": str(tiny)}


@pytest.fixture(scope="session")
def finished(tmp_path_factory, small_run):
    """An unbroken run, to read and never to change."""
    out = tmp_path_factory.mktemp("finished") / "run"
    run = open_run(small_run | {"out": str(out)})
    train_rl.main(run)
    run.lock.release()
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def do():
    """Run a stage on a folder in this process, as its script would."""

    def work(stage, out, **flags):
        run = open_run(flags | {"out": str(out)})
        try:
            return stage(run)
        finally:
            run.lock.release()

    return work


@pytest.fixture
def server():
    with Server() as running:
        yield running
