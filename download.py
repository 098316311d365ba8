"""Fetch a named corpus once, and keep it in the user's cache."""

import os
import re
import urllib.request
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from files import atomic

CONVOKIT = "https://zissou.infosci.cornell.edu/convokit/datasets/subreddit-corpus"
PRISM = "https://huggingface.co/datasets/HannahRoseKirk/prism-alignment/resolve/main"


def cached(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turing-rl" / name


def fetch(url: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return path
        try:
            with urllib.request.urlopen(url, timeout=60) as response, atomic(path) as file:
                size = int(response.headers.get("Content-Length", 0))
                with tqdm(desc=path.name, total=size, unit="B", unit_scale=True, delay=1) as bar:
                    while chunk := response.read(2**20):
                        bar.update(file.write(chunk))
                if file.tell() < size:
                    raise OSError(f"the connection closed after {file.tell()} of {size} bytes")
        except (OSError, HTTPException) as error:
            raise ValueError(f"could not download {url}: {error}") from None
    return path


def bucket_of(subreddit: str, groupings: str) -> str:
    """ConvoKit files each subreddit under the first range `first~-~last` that holds its name."""
    for bucket in groupings.split():
        low, _, high = bucket.partition("~-~")
        if low <= subreddit <= high:
            return bucket
    raise ValueError(f"ConvoKit has no subreddit {subreddit!r} (names are case-sensitive)")


def locate(source: str) -> Path:
    """The local file or folder for one value of --data."""
    if source == "prism":
        return fetch(f"{PRISM}/conversations.jsonl", cached("prism-conversations.jsonl"))
    if match := re.fullmatch(r"convokit:(\w+)", source):
        name = f"{match[1]}.corpus.zip"
        groupings = fetch(f"{CONVOKIT}/subreddit-groupings.txt", cached("subreddit-groupings.txt"))
        bucket = bucket_of(match[1], groupings.read_text())
        return fetch(f"{CONVOKIT}/corpus-zipped/{bucket}/{name}", cached(name))
    if not Path(source).exists():
        raise ValueError(f"--data {source}: not a file, a folder, convokit:<Subreddit> or prism")
    return Path(source)
