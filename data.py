"""Turn a corpus into (history, context, reply) rows, split by user.

    python data.py --domain reddit --data convokit:AskWomen

A user's earliest conversations are their history, and each later one gives rows. No user is in
two splits. Users are renumbered, and their names are not stored.
"""

import random
from pathlib import Path

from config import Config
from corpus import Conversation, Corpus
from download import locate
from files import Row, digest_files, seed_of, write_rows
from reward import words
from run import SPLITS, Run, command
lazy import chat_corpus
lazy import convokit_corpus
lazy from parallel import progress, say

SAMPLE = Path(__file__).parent / "sample_data"
SFT_SHARE = 0.4  # of the users who are not test users; the rest are for RL
VAL_SHARE = 0.1  # of those


def assign_splits(count: int, test_share: float) -> list[str]:
    """A split for each of `count` users in random order."""
    test = max(1, round(count * test_share)) if test_share else 0
    sft = round((count - test) * SFT_SHARE)
    val = round((count - test - sft) * VAL_SHARE)
    return ["test"] * test + ["sft"] * sft + ["val"] * val + ["rl"] * (count - test - sft - val)


def rows_of(
    conversations: list[Conversation], sizes: tuple[int, int], rng: random.Random
) -> list[Row]:
    """All of one user's rows."""
    if all(conversation.time is not None for conversation in conversations):
        conversations = sorted(conversations, key=lambda conversation: conversation.time or 0)
    size = rng.randint(sizes[0], min(sizes[1], len(conversations) - 1))
    history = [conversation.turns for conversation in conversations[:size]]
    return [
        {"history": history, "context": turns[:at], "reply": turns[at]["text"], "subreddit": where}
        for _, turns, targets, where in conversations[size:]
        for at in targets
    ]


def build_splits(corpus: Corpus, cfg: Config) -> dict[str, list[Row]]:
    users, dropped = [], corpus.dropped
    too_few = f"users with fewer than {cfg.min_conversations} conversations"
    for user, count in corpus.users():
        if count >= cfg.min_conversations:
            users.append(user)
        else:
            dropped[too_few] += 1
    users.sort(key=lambda user: seed_of(cfg.seed, user))
    held_out = {name.lower().removeprefix("r/") for name in cfg.held_out}
    splits: dict[str, list[Row]] = {split: [] for split in SPLITS}

    def room(split: str) -> int | None:
        limit = getattr(cfg, f"{split}_rows")
        return limit - len(splits[split]) if limit else None

    def thin(rows: list[Row], kept: list[Row], why: str) -> list[Row]:
        dropped[why] += len(rows) - len(kept)
        return kept

    planned = assign_splits(len(users), 0 if held_out else cfg.test_share)
    for number, (user, split) in enumerate(zip(progress(users, "users"), planned, strict=True)):
        if room(split) == 0 and (not held_out or room("test") == 0):
            dropped["users beyond the limits on rows"] += 1
            continue
        if len(conversations := corpus.conversations(user)) < cfg.min_conversations:
            dropped[too_few] += 1
            continue
        rng = random.Random(seed_of(cfg.seed, "user", number))
        rows = rows_of(conversations, corpus.history_sizes, rng)
        if inside := [row for row in rows if row["subreddit"].lower() in held_out]:
            split, rows = "test", thin(rows, inside, "test users' rows in other subreddits")
        if cfg.max_reply_words:
            short = [row for row in rows if len(words(row["reply"])) <= cfg.max_reply_words]
            rows = thin(rows, short, f"rows whose reply has over {cfg.max_reply_words} words")
        chosen = rng.sample(range(len(rows)), len(rows))[: cfg.rows_per_user or None][: room(split)]
        rows = thin(rows, [rows[i] for i in sorted(chosen)], "rows beyond the limits on rows")
        splits[split] += [{"user_id": f"user{number:05d}"} | row for row in rows]
    return splits


def prepare_data(run: Run) -> None:
    cfg, reddit = run.cfg, run.cfg.domain == "reddit"
    paths = [locate(source) for source in dict.fromkeys(cfg.data)] or [SAMPLE / cfg.domain]
    members = convokit_corpus.members if reddit else chat_corpus.members
    files = [file for path in paths for file in (members(path) if path.is_dir() else [path])]
    inputs = {"data": digest_files(files)}
    if run.has("data", inputs):
        return
    corpus = convokit_corpus.ConvoKit() if reddit else chat_corpus.ChatLog()
    for path in paths:
        corpus.add(path)
    splits = build_splits(corpus, cfg)
    corpus.db.close()
    users = {split: len({row["user_id"] for row in rows}) for split, rows in splits.items()}
    say("Kept " + ", ".join(f"{len(splits[s])} {s} rows ({users[s]} users)" for s in SPLITS))
    for why, count in (+corpus.dropped).items():
        say(f"  dropped {count:,} {why}")
    if empty := [split for split in ("sft", "rl", "test") if not splits[split]]:
        raise ValueError(
            f"too few usable users: no rows for {', '.join(empty)}. Add data, lower "
            f"--min-conversations (now {cfg.min_conversations}) or raise --max-reply-words"
            + (", and check the names in --held-out" if cfg.held_out else "")
        )
    run.record("data", inputs, dropped=+corpus.dropped)
    for split in SPLITS:  # test.jsonl is the last, and marks the stage as done
        write_rows(run.out / "data" / f"{split}.jsonl", splits[split])


def main(run: Run) -> None:
    prepare_data(run)
    say(f"The rows are in {run.out / 'data'}")


if __name__ == "__main__":
    command(__doc__, main)
