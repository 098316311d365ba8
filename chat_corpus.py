"""Read chats with an assistant: PRISM's conversations.jsonl, or a log of OpenAI-style messages."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from corpus import (
    Conversation,
    Corpus,
    as_id,
    as_object,
    as_text,
    as_time,
    first,
    mask_addresses,
)
from files import Row, digest, located, read_lines
from parallel import progress

ROLES = {"user": "me", "human": "me", "assistant": "assistant", "model": "assistant"}
UNSEEN_ROLES = ("system", "developer", "tool", "function")  # the user never saw these


def role_of(message: Any) -> str:
    role = as_text(as_object(message, "a message")["role"], "role").lower()
    if role not in ROLES and role not in UNSEEN_ROLES:
        raise ValueError(f"unknown role {role!r:.40}: expected user, assistant or system")
    return ROLES.get(role, "")


def content_of(message: Row) -> str:
    content = message.get("content") if message.get("tool_calls") else message["content"]
    parts = content if isinstance(content, list) else [content]
    texts = (as_text(p.get("text") if isinstance(p, dict) else p, "content") for p in parts)
    return "\n".join(text for text in texts if text not in ("", "EMPTY STRING"))  # PRISM's blank


def turns_of(messages: list[Any]) -> list[dict[str, str]]:
    """Messages as alternating turns: empty ones go, and two in a row by one side are joined."""
    spoken = [(role, text) for m in messages if (role := role_of(m)) and (text := content_of(m))]
    return [
        {"speaker": speaker, "text": "\n".join(text for _, text in run)}
        for speaker, run in groupby(spoken, key=lambda pair: pair[0])
    ]


def keep_chosen(messages: list[Any]) -> list[Row]:
    """PRISM offers several replies a turn. Keep the first chosen one, else the highest scored."""

    def merit(message: Row) -> tuple[bool, bool, float]:
        chosen = str(message.get("if_chosen")).lower() in ("true", "1")
        score = float(as_text(message.get("score"), "score") or 0)
        return bool(content_of(message)), chosen, 0 if chosen else score

    kept: list[Row] = []
    for (role, _), run in groupby(messages, key=lambda m: (role_of(m), m.get("turn"))):
        offered = list(run)
        kept += [max(offered, key=merit)] if role == "assistant" else offered
    return kept


class ChatLog(Corpus):
    history_sizes = (2, 4)

    def __init__(self) -> None:
        super().__init__()
        self.db.execute("CREATE TABLE chat (user, digest, time, turns, UNIQUE (user, digest))")

    def add(self, path: Path) -> None:
        with members(path)[0].open("rb") as stream:
            for where, record in progress(
                read_lines(stream, stream.name), path.name, unit=" chats"
            ):
                with located(where):
                    self.add_conversation(record)

    def add_conversation(self, record: Row) -> None:
        user = as_id(record["user_id"], "user_id")
        prism = "conversation_history" in record
        messages = record["conversation_history" if prism else "messages"]
        if not isinstance(messages, list):
            raise ValueError("the messages must be a list")
        turns = turns_of(keep_chosen(messages) if prism else messages)
        time = as_time(first(record, "timestamp", "created_at", "generated_datetime"))
        values = [user, digest(turns), time, json.dumps(turns)]
        if not any(turn["speaker"] == "me" for turn in turns):
            self.dropped["conversations in which the user says nothing"] += 1
        elif not self.db.execute("INSERT OR IGNORE INTO chat VALUES (?, ?, ?, ?)", values).rowcount:
            self.dropped["conversations that repeat another"] += 1  # history would give it away

    def users(self) -> Iterable[tuple[str, int]]:
        return self.db.execute("SELECT user, COUNT(*) FROM chat GROUP BY user")

    def conversations(self, user: str) -> list[Conversation]:
        conversations = []
        query = "SELECT time, turns FROM chat WHERE user = ? ORDER BY rowid"
        for time, stored in self.db.execute(query, [user]):
            turns = [turn | {"text": mask_addresses(turn["text"])} for turn in json.loads(stored)]
            mine = [index for index, turn in enumerate(turns) if turn["speaker"] == "me"]
            conversations.append(Conversation(time, turns, targets=mine[1:]))
        return conversations


def members(path: Path) -> list[Path]:
    return [path / "conversations.jsonl" if path.is_dir() else path]
