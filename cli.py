"""The installed command: `turing-rl train_rl --domain reddit` runs train_rl.py."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("train_rl", "train_sft", "persona", "data", "eval", "simulate", "export")
HERE = Path(__file__).parent


def expose_modules() -> None:
    """Let the flat files import one another, as they do in a checkout."""
    sys.path.insert(0, str(HERE))


def main() -> None:
    script = sys.argv[1].removesuffix(".py") if sys.argv[1:] else ""
    if script not in SCRIPTS:
        print(f"usage: turing-rl {{{','.join(SCRIPTS)}}} [--help | flags]")
        sys.exit(0 if script in ("-h", "--help") else 2)
    expose_modules()
    del sys.argv[0]
    runpy.run_path(str(HERE / f"{script}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
