"""What the corpus readers share: their result, and reading fields as people really write them."""

import math
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from files import Row


class Conversation(NamedTuple):
    time: float | None
    turns: list[dict[str, str]]
    targets: list[int]  # the turns that may become a row's reply
    subreddit: str = ""


class Corpus:
    """Records stream into a temporary database on disk, and come back one user at a time."""

    history_sizes: tuple[int, int]  # fewest and most conversations in a user's history

    def __init__(self) -> None:
        self.db = sqlite3.connect("")  # deleted when closed
        self.dropped: Counter[str] = Counter()

    def add(self, path: Path) -> None:
        raise NotImplementedError

    def users(self) -> Iterable[tuple[str, int]]:
        """Each user, with their number of conversations."""
        raise NotImplementedError

    def conversations(self, user: str) -> list[Conversation]:
        raise NotImplementedError


def first(record: Row, *names: str) -> Any:
    """The first of several spellings of a field that has a value."""
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def as_object(value: Any, what: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value


def as_id(value: Any, what: str) -> str:
    """17, 17.0 and "17" are the same id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not str(value).strip():
        raise ValueError(f"{what} must be text or a whole number, not {value!r:.40}")
    return as_text(str(value), what)


def as_text(value: Any, what: str) -> str:
    if value is not None and type(value) not in (str, int, float):
        raise ValueError(f"{what} must be text, not {value!r:.40}")
    # Half an emoji is valid JSON, but nothing can store or tokenise it.
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text.replace("\r\n", "\n").strip()


def as_time(value: Any) -> float | None:
    """Seconds since 1970, from a number or an ISO 8601 date (UTC unless it says otherwise)."""
    if not (text := as_text(value, "the timestamp")):
        return None
    if re.fullmatch(r"-?[\d.]+(e\+?\d+)?|nan", text):
        return None if math.isnan(float(text)) else float(text)
    try:
        moment = datetime.fromisoformat(text.removesuffix("UTC").strip())
    except ValueError:
        raise ValueError(
            f"the timestamp {text!r:.40} is neither seconds nor ISO 8601 (2024-02-01T09:30:00)"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def mask_addresses(text: str) -> str:
    return re.sub(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+", "[email]", text)
