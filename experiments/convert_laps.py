"""Convert github.com/informagi/laps into a chat log, for --data.

    python experiments/convert_laps.py laps/dataset laps.jsonl
    python train_rl.py --domain chat --data laps.jsonl --min-conversations 3

To bring your own chats, write the same lines: a `user_id` and `messages` for each conversation.
"""

import argparse
import json
from pathlib import Path


def convert(source: Path, target: Path) -> None:
    if not (paths := sorted(source.rglob("*.json"))):
        raise SystemExit(f"error: no .json files under {source}")
    with target.open("w") as out:
        for path in paths:
            for worker in json.loads(path.read_bytes()):
                for session in worker["sessions"]:
                    turns = session["dialogue"]
                    messages = [{"role": t["role"].lower(), "content": t["message"]} for t in turns]
                    line = {"user_id": worker["worker_id"], "messages": messages}
                    print(json.dumps(line), file=out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the repository's dataset folder")
    parser.add_argument("target", type=Path, help="the file to write")
    convert(**vars(parser.parse_args()))
