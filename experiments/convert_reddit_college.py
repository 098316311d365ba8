"""Convert github.com/emorynlp/reddit-college into a ConvoKit folder, for --data.

    python experiments/convert_reddit_college.py reddit-college/dat college
    python train_rl.py --domain reddit --data college

To bring your own forum, write the same two files.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def utterances(node: dict[str, Any], name: str, parent: str | None) -> Iterator[dict[str, Any]]:
    """A post or comment, then everything below it."""
    yield {
        "id": name,
        "reply-to": parent,
        "speaker": node["author"] or "[deleted]",
        "timestamp": node["created"],
        "text": node["text"],
    }
    for child_name, child in (node.get("comments") or node.get("replies") or {}).items():
        yield from utterances(child, child_name, name)


def convert(source: Path, target: Path) -> None:
    if not (paths := sorted(source.rglob("*.json"))):
        raise SystemExit(f"error: no .json files under {source}")
    target.mkdir(parents=True, exist_ok=True)
    threads = {}
    with (target / "utterances.jsonl").open("w") as out:
        for path in paths:
            post = json.loads(path.read_bytes())
            threads[post["sid"]] = {"title": post["title:"], "subreddit": path.parent.name}
            for utterance in utterances(post, post["sid"], None):
                print(json.dumps(utterance | {"conversation_id": post["sid"]}), file=out)
    (target / "conversations.json").write_text(json.dumps(threads))
    print(f"{len(threads)} threads written to {target}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the repository's dat folder")
    parser.add_argument("target", type=Path, help="the folder to write")
    convert(**vars(parser.parse_args()))
