"""The run folder: what each stage was made from, so that nothing stale is ever reused.

A stage writes `stage.json` (its settings, inputs and model revisions) and then its product.
Once the product exists, that record binds every later command on the folder.
"""

import argparse
import ctypes
import io
import json
import platform
import sqlite3
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
lazy import torch
lazy from safetensors import SafetensorError, safe_open
lazy from torch import Tensor

from config import SETTINGS, Config, absolute, add_flags, make_config, spell
from files import Row, digest_files, read_json, read_rows, write_json
lazy import parallel
lazy from model import Transformer, checkpoint_folder, load_model, weight_files

FORMAT = 1
SPLITS = ("sft", "rl", "val", "test")
SHARED_STAGES = ("data", "persona", "sft")  # every other stage is an RL policy, named by its user
PRODUCTS = {"data": "test.jsonl", "persona": "personas.jsonl"}
PACKAGES = ("torch", "numpy", "tokenizers", "safetensors", "huggingface_hub", "jinja2")


def product(out: Path, stage: str) -> Path:
    return out / stage / PRODUCTS.get(stage, "checkpoint.safetensors")


def read_record(out: Path, stage: str) -> dict[str, Any]:
    return read_json(out / stage / "stage.json") if product(out, stage).exists() else {}


def read_checkpoint(path: Path, part: str = "") -> tuple[Row, dict[str, Tensor]]:
    """A checkpoint's progress (`step`, `steps`...), and the tensors of one part of it."""
    try:
        with safe_open(path, framework="pt") as file:
            names = [name for name in file.keys() if name.startswith(f"{part}/")]
            tensors = {name.partition("/")[2]: file.get_tensor(name).clone() for name in names}
            return json.loads(file.metadata()["progress"]), tensors
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def settings_for(flags: dict[str, Any]) -> Config:
    """The flags given, then what the folder was made with, then the preset."""
    flags = absolute(flags)
    out = Path(flags.get("out") or f"runs/{flags.get('domain', 'reddit')}")
    if (out / "run.json").exists() and (found := read_json(out / "run.json")["format"]) > FORMAT:
        raise ValueError(f"{out} has format {found}, from a later release; this one reads {FORMAT}")
    stored: dict[str, Any] = {}
    name = flags.get("name") or flags.get("reward", "turing")
    for stage in (*SHARED_STAGES, name):
        stored |= read_record(out, stage).get("settings", {})
    if name not in SHARED_STAGES and product(out, name).exists() and "epochs" not in flags:
        stored["steps"] = read_checkpoint(product(out, name))[0]["steps"]
    return make_config(**stored | flags | {"out": str(out)})


class Run:
    def __init__(self, cfg: Config) -> None:
        self.cfg, self.out = cfg, Path(cfg.out)
        self.revisions: dict[str, str] = {}
        self.folders: dict[str, Path] = {}
        for stage in (*SHARED_STAGES, cfg.name):
            record = read_record(self.out, stage)
            self.revisions |= record.get("models", {})
            self.refuse_changed_settings(stage, record.get("settings", {}))

    def refuse_changed_settings(self, stage: str, stored: dict[str, Any]) -> None:
        changes = [
            f"{spell(name, before)}, not {spell(name, now)}"
            for name, before in stored.items()
            # The data is compared by its content, and a server may move.
            if name != "data" and not name.endswith("_url")
            if (now := getattr(self.cfg, name))
            != (tuple(before) if type(before) is list else before)
        ]
        if changes:
            other = "--out" if stage in SHARED_STAGES else "--name (or --out)"
            raise ValueError(
                f"{self.out / stage} was made with {'; '.join(changes)}. "
                f"Keep the old setting to carry on, or choose a new {other}."
            )

    def claim(self) -> None:
        """Become the folder's only writer. The system frees the lock however the process ends."""
        if not (self.out / "run.json").exists():
            for name in ("data", "persona", "sft", "eval", "report.html", self.cfg.name):
                if (self.out / name).exists():
                    raise ValueError(
                        f"{self.out} is not a run folder, yet has {name}: change --out"
                    )
        self.out.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.out / ".lock")
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(
                f"another process is using {self.out}: wait, or change --out"
            ) from None
        if not (self.out / "run.json").exists():
            write_json(self.out / "run.json", {"format": FORMAT})

    def product(self, stage: str) -> Path:
        return product(self.out, stage)

    def policies(self) -> list[str]:
        found = sorted(path.parent.name for path in self.out.glob("*/checkpoint.safetensors"))
        return sorted(found, key=lambda name: name != "sft")

    def inputs(self, stage: str) -> dict[str, str]:
        """Fingerprints of the earlier stages' products that this stage reads."""
        inputs = {"rows": digest_files(self.out / "data" / f"{split}.jsonl" for split in SPLITS)}
        if stage != "persona" and self.cfg.representation != "history":
            inputs["personas"] = digest_files([self.product("persona")])
        if stage not in SHARED_STAGES:
            inputs["SFT weights"] = digest_files([self.product("sft")])
        return inputs

    def has(self, stage: str, inputs: dict[str, str] | None = None) -> bool:
        """Whether the stage has a product. If it has, it must come from today's inputs."""
        if record := read_record(self.out, stage):
            for name, fingerprint in (inputs or self.inputs(stage)).items():
                if record["inputs"].get(name) != fingerprint:
                    raise ValueError(
                        f"{self.out / stage} was made from different {name}. "
                        "Put the old back to carry on, or choose a new --out."
                    )
        return bool(record)

    def record(self, stage: str, inputs: dict[str, str] | None = None, **notes: Any) -> None:
        kind = stage if stage in SHARED_STAGES else "rl"
        names = [name for name, spec in SETTINGS.items() if kind in spec.metadata["stages"]]
        used = {self.cfg.helper, *(getattr(self.cfg, name) for name in names)}
        record = {
            "settings": {name: getattr(self.cfg, name) for name in names},
            "inputs": inputs or self.inputs(stage),
            "models": {name: at for name, at in self.revisions.items() if name in used},
            "machine": {
                "device": self.cfg.device or ("cuda" if torch.cuda.is_available() else "cpu"),
                "dtype": self.cfg.dtype or "native",
                "threads": torch.get_num_threads(),
            },
            "packages": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
        }
        write_json(self.out / stage / "stage.json", record | notes)

    def rows(self, split: str) -> list[Row]:
        """A split's rows, each with its user's persona if the policy reads one."""
        rows = read_rows(self.out / "data" / f"{split}.jsonl")
        if self.cfg.representation == "history":
            return rows
        personas = {row["user_id"]: row["persona"] for row in read_rows(self.product("persona"))}
        return [row | {"persona": personas[row["user_id"]]} for row in rows]

    def folder(self, name: str) -> Path:
        """A model's files, at the revision that this run has used so far."""
        if name not in self.folders:
            folder = checkpoint_folder(name, self.revisions.get(name))
            revision = folder.name  # of a hub snapshot: its commit
            if Path(name).is_dir():
                revision = digest_files([folder / "config.json", *weight_files(folder)])
            if self.revisions.setdefault(name, revision) != revision:
                raise ValueError(f"the model {name} has changed since {self.out} was made with it")
            self.folders[name] = folder
        return self.folders[name]

    def load(self, name: str) -> Transformer:
        model = load_model(self.folder(name), self.cfg.dtype or None, self.cfg.device or None)
        model.recompute = self.cfg.recompute
        return model


def make_parser(description: str | None, names: list[str]) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=description, formatter_class=layout, allow_abbrev=False
    )
    add_flags(parser, names)
    return parser


def keep_freed_memory() -> None:
    """glibc returns a step's tensors to the system, and the next step faults every page back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)  # never
        mallopt(mmap_threshold, 32 << 20)  # the most that it takes


def open_run(flags: dict[str, Any]) -> Run:
    """Open the folder that the flags name, to write in it."""
    cfg = settings_for(flags)
    try:
        torch.empty(0, device=cfg.device or "cpu")
    except RuntimeError, AssertionError:
        raise ValueError(f"--device {cfg.device} is not available to PyTorch here") from None
    keep_freed_memory()
    parallel.start(cfg.device)
    run = Run(cfg)
    parallel.on_main(run.claim)
    if not cfg.data:
        parallel.say(
            "Using the bundled sample: its people are fictional and its text is model-written. "
            "For real data, pass --data SOURCE."
        )
    fresh = make_config(**absolute(flags))
    kept = [name for name in SETTINGS if getattr(cfg, name) != getattr(fresh, name)]
    if kept := [name for name in kept if name != "out"]:
        shown = " ".join(spell(name, getattr(cfg, name)) for name in kept)
        parallel.say(f"Keeping the settings that {run.out} was made with: {shown}")
    return run


def plainly(main: Callable[[], None]) -> None:
    """Run a command, and end on a plain message if the input or the machine is at fault."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an emoji must not end a run on an old console
    try:
        main()
    except (ValueError, OSError, sqlite3.Error) as error:
        if sys.flags.dev_mode:  # python -X dev
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nStopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(130)
    parallel.stop()


def command(description: str | None, work: Callable[[Run], Any]) -> None:
    """The entry point of a stage's script."""
    flags = vars(make_parser(description, list(SETTINGS)).parse_args())
    plainly(lambda: work(open_run(flags)))
