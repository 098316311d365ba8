"""Read Reddit threads from ConvoKit folders and zips."""

import html
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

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
from files import MAX_LINE_BYTES, Row, located, read_lines
from parallel import progress

MEMBERS = ("utterances.jsonl", "conversations.json")
GONE = ("", "[deleted]", "[removed]")
# "remind_bot" and "RemindBot" are bots; Talbot is a person.
BOT_NAME = re.compile(r"(?i:^automoderator$|(^|[_-])bot([_\d-]|$))|[a-z0-9](Bot|BOT)([_\d-]|$)")
REDDIT_LINK = re.compile(r"(?i)(https?://)?\b([a-z]{1,4}\.)?(reddit\.com|redd\.it)/[^\s)\]]*")
MENTION = re.compile(r"(?i)(?<![\w/])/?u(ser)?/[\w\\-]{3,}")


def clean(text: str) -> str:
    # Only entities that end in ";": html.unescape alone would also rewrite "?a=1&copy=2".
    for _ in range(2):  # Reddit escapes its own escapes: "&amp;#x200B;"
        text = re.sub(r"&#?\w{1,10};", lambda match: html.unescape(match[0]), text)
    text = MENTION.sub("[user]", REDDIT_LINK.sub("[link]", text.replace("\u200b", "")))
    return mask_addresses(text).strip()


def members(path: Path) -> list[Any]:
    """The two files that matter, at the top of a folder or zip, or one folder down."""
    if path.is_file() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a ConvoKit folder or zip (a chat log needs --domain chat)")
    root: Any = zipfile.Path(path) if path.is_file() else path
    folders = [root, *(child for child in root.iterdir() if child.is_dir())]
    found = [folder for folder in folders if (folder / MEMBERS[0]).exists()]
    if len(found) != 1:
        raise ValueError(f"{path} must hold one corpus, but has {len(found)} {MEMBERS[0]}")
    return [found[0] / name for name in MEMBERS if (found[0] / name).exists()]


def read_items(stream: IO[str]) -> Iterator[tuple[str, Any]]:
    """The items of one JSON object, which for a large subreddit would not fit in memory."""
    decode, key = json.JSONDecoder().raw_decode, re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
    text, at, line = "", 0, 1
    while True:
        try:
            if not (match := key.match(text, at)):
                raise json.JSONDecodeError("Expecting a thread id", text, at)
            value, at = decode(text, match.end())
            yield json.loads(match[1]), value
        except json.JSONDecodeError as error:  # or only cut off by the end of what we have read
            more = stream.read(2**20) if len(text) - at <= MAX_LINE_BYTES else ""
            if not more and re.fullmatch(r"\s*(\{\s*)?\}\s*", text[at:]):
                return
            if not more:
                raise ValueError(
                    f"line {line + error.lineno - 1}: not valid JSON ({error.msg})"
                ) from None
            text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)


class ConvoKit(Corpus):
    history_sizes = (2, 6)

    def __init__(self) -> None:
        super().__init__()
        self.db.execute(
            "CREATE TABLE post (id, thread, parent, user, time, text, subreddit, usable)"
        )
        self.db.execute("CREATE TABLE thread (id, title, subreddit)")

    def add(self, path: Path) -> None:
        utterances, *threads = members(path)
        try:
            with utterances.open("rb") as stream:
                lines = progress(read_lines(stream, utterances), path.name, unit=" posts")
                posts = (self.read_post(*line) for line in lines)
                self.db.executemany("INSERT INTO post VALUES (?, ?, ?, ?, ?, ?, ?, ?)", posts)
            for member in threads:
                with member.open("r", encoding="utf-8-sig") as text, located(member):
                    titles = (self.read_thread(*item) for item in read_items(text))
                    self.db.executemany("INSERT INTO thread VALUES (?, ?, ?)", titles)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def read_thread(self, thread: str, record: Any) -> tuple[str, str, str]:
        record = as_object(record, f"thread {thread}")
        record = record | as_object(record.get("meta") or {}, "meta")
        title, subreddit = (as_text(record.get(name), name) for name in ("title", "subreddit"))
        return as_id(thread, "a thread's id"), title, subreddit

    def read_post(self, where: str, record: Row) -> tuple[Any, ...]:
        with located(where):
            post = as_id(record["id"], "id")
            thread = as_id(first(record, "conversation_id", "root"), "conversation_id")
            parent = first(record, "reply-to", "reply_to")
            parent = None if parent is None or post == thread else as_id(parent, "reply-to")
            user = first(record, "speaker", "user")
            user = first(user, "id", "name") if isinstance(user, dict) else user
            user = "[deleted]" if user is None else as_id(user, "speaker")
            text, time = as_text(record["text"], "text"), as_time(record.get("timestamp"))
            meta = as_object(record.get("meta") or {}, "meta")
            subreddit = as_text(meta.get("subreddit"), "subreddit")
        fault = ""
        if parent is not None and (text in GONE or user in GONE):
            fault, text = "comments deleted or removed", text or "[deleted]"
        elif parent is not None and (BOT_NAME.search(user) or "I am a bot" in text):
            fault, text = "comments by bots", "[bot]"
        if fault:
            self.dropped[fault] += 1
        return post, thread, parent, user, time, text, subreddit, parent is not None and not fault

    def users(self) -> Iterable[tuple[str, int]]:
        self.db.executescript("""
            CREATE INDEX post_id ON post (id, thread);
            CREATE INDEX post_user ON post (user, thread) WHERE usable;
            CREATE INDEX thread_id ON thread (id);
        """)
        query = "SELECT user, COUNT(DISTINCT thread) FROM post WHERE usable GROUP BY user"
        return self.db.execute(query)

    def conversations(self, user: str) -> list[Conversation]:
        """Each thread, cut to the user's last comment in it and what stands above that."""
        query = """SELECT thread, id, time, subreddit FROM post WHERE user = ? AND usable
                   ORDER BY time, rowid"""
        last = {thread: rest for thread, *rest in self.db.execute(query, [user])}
        conversations = []
        for thread, (post, time, subreddit) in last.items():
            if not (chain := self.chain(thread, post)):
                self.dropped["threads with a missing parent or a loop of replies"] += 1
                continue
            query = "SELECT title, subreddit FROM thread WHERE id = ?"
            title, listed_in = self.db.execute(query, [thread]).fetchone() or ("", "")
            poster, body = chain[0]
            chain[0] = poster, f"{title}\n{'' if body in GONE else body}".strip() or "[deleted]"
            speakers = {poster: "op", "[deleted]": "other", user: "me"}
            turns = [
                {"speaker": speakers.get(who, "other"), "text": clean(text)} for who, text in chain
            ]
            if poster != user:
                turns[0]["speaker"] = "op"  # even one who has since deleted their account
            if turns[-1]["text"]:
                conversations.append(
                    Conversation(time, turns, [len(turns) - 1], subreddit or listed_in)
                )
        return conversations

    def chain(self, thread: str, post: str | None) -> list[tuple[str, str]]:
        """Authors and texts from the opening post down to `post`; empty if the way is broken."""
        chain: dict[str, tuple[str, str]] = {}
        while post is not None:
            query = "SELECT parent, user, text FROM post WHERE id = ? AND thread = ?"
            found = self.db.execute(query, [post, thread]).fetchone()
            if found is None or post in chain:
                return []
            chain[post], post = found[1:], found[0]
        return list(chain.values())[::-1]
