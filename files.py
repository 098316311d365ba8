"""Reading JSON with errors that name the file and line, and writing files atomically."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

type Row = dict[str, Any]
MAX_LINE_BYTES = 8 * 2**20


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put a file and line in front of whatever is wrong with the record being read."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where}: the field {error} is missing") from None
    except UnicodeDecodeError:
        raise ValueError(f"{where}: not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}: not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ValueError(f"{where}: nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def read_lines(stream: IO[bytes], name: object) -> Iterator[tuple[str, Row]]:
    """Each object of a JSON Lines stream, with where it stands."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        where = f"{name}, line {number}"
        with located(where):
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MB a line")
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            if not isinstance(record := json.loads(text), dict):
                raise ValueError("expected one JSON object on each line")
        yield where, record


def read_rows(path: Path) -> list[Row]:
    with path.open("rb") as stream:
        return [row for _, row in read_lines(stream, path)]


def read_json(path: Path) -> Any:
    with located(path):
        return json.loads(path.read_bytes())


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, whatever kills the process or fills the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    with atomic(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic(path) as stream:
        for row in rows:
            stream.write(json.dumps(row, allow_nan=False).encode() + b"\n")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest(*hashes)


def seed_of(*values: Any) -> int:
    """Every random choice is seeded by what it is for, so there is no random state to save."""
    return int(digest(*values)[:15], 16)
