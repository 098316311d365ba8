"""Corpora to rows: the paper's rules, files as people save them, and downloads."""

import io
import json
import shutil
import zipfile
from itertools import combinations

import convert_laps
import convert_reddit_college
import pytest
from hypothesis import given
from hypothesis import strategies as st

import download
from chat_corpus import ChatLog, keep_chosen, turns_of
from convokit_corpus import BOT_NAME, ConvoKit, clean, read_items
from data import SAMPLE, prepare_data
from files import MAX_LINE_BYTES, read_lines, read_rows, write_rows
from run import SPLITS

ALL_ROWS = dict(sft_rows=0, rl_rows=0, val_rows=0, test_rows=0, rows_per_user=0, max_reply_words=0)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "id", "score"]), inner)
    ),
    max_leaves=8,
)


@pytest.fixture
def build(do, tmp_path):
    def rows(*sources, **flags):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        do(prepare_data, out, **ALL_ROWS | flags | {"data": list(map(str, sources))})
        return {split: read_rows(out / "data" / f"{split}.jsonl") for split in SPLITS}

    return rows


def post(name, parent, speaker, text="hello", thread="t", time=0):
    return {
        "id": name,
        "conversation_id": thread,
        "reply-to": parent,
        "speaker": speaker,
        "text": text,
        "timestamp": time,
    }


def forum(tmp_path, posts):
    write_rows(tmp_path / "utterances.jsonl", posts)
    (tmp_path / "conversations.json").write_text('{"t": {"title": "Title"}}')
    corpus = ConvoKit()
    corpus.add(tmp_path)
    return corpus


def chats():
    roles = ["user", "assistant", "user"]
    return [
        {
            "user_id": str(user),
            "timestamp": 86400 * day,
            "messages": [
                {"role": r, "content": f"day {day}\nturn {i} 你好 こんにちは 🙂"}
                for i, r in enumerate(roles)
            ],
        }
        for user in range(10)
        for day in range(6)
    ]


@pytest.mark.parametrize(("domain", "count", "most"), [("reddit", 60, 6), ("chat", 40, 4)])
def test_the_sample_splits_by_user_with_history_apart_from_targets(build, domain, count, most):
    splits = build(domain=domain)
    users = [{row["user_id"] for row in rows} for rows in splits.values()]
    assert all(a.isdisjoint(b) for a, b in combinations(users, 2))
    assert sum(map(len, users)) == count and len(users[3]) == count / 5
    assert len(users[0]) == round(0.4 * 0.8 * count)
    for row in sum(splits.values(), []):
        assert 2 <= len(row["history"]) <= most
        assert row["context"][:2] not in [turns[:2] for turns in row["history"]]
    assert "fictional_" not in json.dumps(splits)
    assert splits == build(domain=domain) != build(domain=domain, seed=1)


def test_held_out_subreddits_decide_the_test_users(build):
    splits = build(held_out=["pennywise"])
    assert {row["subreddit"] for row in splits.pop("test")} == {"PennyWise"}
    assert "PennyWise" not in {row["subreddit"] for rows in splits.values() for row in rows}


def test_a_thread_is_cut_to_the_ancestors_of_the_users_last_comment(tmp_path):
    corpus = forum(tmp_path, [
        post("t", None, "poster", "Body &amp; more"),
        post("a", "t", "ann", "first", time=1),
        post("b", "a", "[deleted]", "[removed]", time=2),
        post("c", "b", "AutoModerator", "rules", time=3),
        post("d", "c", "poster", "ask u/someone", time=4),
        post("e", "d", "ann", "&gt; quoted\n\nlast", time=6),
        post("f", "t", "ann", "aside", time=5),
    ])  # fmt: skip
    assert dict(corpus.users()) == {"ann": 1, "poster": 1}
    (found,) = corpus.conversations("ann")
    assert [(turn["speaker"], turn["text"]) for turn in found.turns] == [
        ("op", "Title\nBody & more"), ("me", "first"), ("other", "[removed]"), ("other", "[bot]"),
        ("op", "ask [user]"), ("me", "> quoted\n\nlast"),
    ]  # fmt: skip
    assert found.targets == [5]


def test_orphans_self_replies_and_cycles_are_counted(tmp_path):
    broken = [post("a", "gone", "a"), post("b", "b", "b"), post("c", "d", "c"), post("d", "c", "d")]
    corpus = forum(tmp_path, [post("t", None, "poster"), *broken])
    assert [corpus.conversations(user) for user in dict(corpus.users())] == [[]] * 4
    assert corpus.dropped == {"threads with a missing parent or a loop of replies": 4}


def test_talbot_is_a_person_and_identifiers_become_placeholders():
    names = ["Talbot", "abbot99", "Bottle", "RemindMeBot", "haiku_bot", "automoderator"]
    assert [bool(BOT_NAME.search(name)) for name in names] == [False] * 3 + [True] * 3
    text = "/u/Ann_1 see https://old.reddit.com/r/x/1 or a.b@c.org, you/they x.org?a=1&copy=2"
    assert clean(text) == "[user] see [link] or [email], you/they x.org?a=1&copy=2"


def test_zips_old_spellings_and_several_sources_give_the_same_rows(build, tmp_path):
    posts, names = (
        read_rows(SAMPLE / "reddit/utterances.jsonl"),
        {"conversation_id": "root", "reply-to": "reply_to"},
    )
    old = [
        {names.get(k, k): v for k, v in p.items()} | {"speaker": {"id": p["speaker"]}}
        for p in posts
    ]
    for name, part in (("a.zip", old[:300]), ("b.zip", old[300:][::-1])):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(
                "inner/utterances.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, part))
            )
            archive.write(SAMPLE / "reddit/conversations.json", "inner/conversations.json")
    assert build(tmp_path / "a.zip", tmp_path / "b.zip") == build()


@given(
    st.dictionaries(st.text(), st.dictionaries(st.text(), st.text())),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_a_json_object_streams_in_pieces_of_any_size(value, piece, indent):
    class Trickle(io.StringIO):
        def read(self, _):
            return super().read(piece)

    assert dict(read_items(Trickle(json.dumps(value, indent=indent)))) == value


def test_a_cut_off_json_object_is_refused_with_its_line():
    with pytest.raises(ValueError, match="line 3"):
        list(read_items(io.StringIO('{\n"a": {},\n"b": {"title"')))


def test_prism_keeps_the_first_chosen_reply_else_the_best():
    def offer(turn, text, score, chosen):
        return {"turn": turn, "role": "model", "content": text, "score": score, "if_chosen": chosen}

    history = [
        {"turn": 0, "role": "user", "content": "q0"},
        offer(0, "EMPTY STRING", 99, True),
        offer(0, "first", 1, True), offer(0, "second", 50, True),
        {"turn": 1, "role": "user", "content": "q1"},
        offer(1, "low", 3, False), offer(1, "high", 70, False),
    ]  # fmt: skip
    assert [turn["text"] for turn in turns_of(keep_chosen(history))] == [
        "q0",
        "first",
        "q1",
        "high",
    ]


def each_message(change):
    return lambda chat: chat | {"messages": [new for m in chat["messages"] for new in change(m)]}


MESSY = {
    "capitals": each_message(lambda m: [m | {"role": m["role"].title()}]),
    "parts": each_message(
        lambda m: [m | {"content": [{"type": "image_url"}, {"type": "text", "text": m["content"]}]}]
    ),
    "system": each_message(lambda m: [{"role": "system", "content": "Be kind"}, m]),
    "null": each_message(lambda m: [m, {"role": "assistant", "content": None}]),
    "two in a row": each_message(lambda m: [m | {"content": c} for c in m["content"].split("\n")]),
    "numeric ids": lambda chat: chat | {"user_id": int(chat["user_id"])},
    "no times": lambda chat: chat | {"timestamp": None},
    "textual times": lambda chat: (
        chat | {"timestamp": f"2024-01-0{chat['timestamp'] // 86400 + 1} 10:00:00Z"}
    ),
}


@pytest.mark.parametrize("change", MESSY.values(), ids=MESSY)
def test_a_messy_chat_log_gives_the_rows_of_a_clean_one(build, tmp_path, change):
    write_rows(tmp_path / "clean", chats())
    lines = [json.dumps(change(chat), ensure_ascii=False) for chat in chats()]
    (tmp_path / "messy").write_bytes(("\ufeff" + "\r\n \r\n".join(lines)).encode())
    assert build(tmp_path / "messy", domain="chat") == build(tmp_path / "clean", domain="chat")


def test_history_is_earlier_than_every_target(build, tmp_path):
    write_rows(tmp_path / "log", chats()[::-1])
    rows = build(tmp_path / "log", domain="chat")["rl"]
    assert rows and all(
        turns[0]["text"] < row["context"][0]["text"] for row in rows for turns in row["history"]
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"user_id": 1, "messages": [', "not valid JSON"),
        (b"[1]", "one JSON object"),
        (b'{"messages": []}', "user_id"),
        (b'{"user_id": 1, "messages": [{"role": "narrator", "content": "x"}]}', "narrator"),
        (b'{"user_id": 1, "messages": [], "timestamp": "01/02/2024"}', "01/02/2024"),
        (b'{"user_id": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"x" * (MAX_LINE_BYTES + 9), "limit"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_with_its_cause(build, tmp_path, line, cause):
    (tmp_path / "log.jsonl").write_bytes(json.dumps(chats()[0]).encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"log.jsonl, line 3: .*{cause}"):
        build(tmp_path / "log.jsonl", domain="chat")


@given(st.sampled_from([*post("a", "t", "u"), "meta"]), JSON)
def test_any_value_in_a_post_is_read_or_refused_with_its_place(field, value):
    corpus = ConvoKit()
    try:
        values = corpus.read_post("here", post("a", "t", "u") | {field: value})
        assert corpus.db.execute(
            "INSERT INTO post VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values
        ).rowcount
    except ValueError as error:
        assert str(error).startswith("here: ")


@given(st.sampled_from(["user_id", "timestamp", "messages", "conversation_history"]), JSON)
def test_any_value_in_a_chat_is_read_or_refused_with_its_place(tmp_path_factory, field, value):
    path, corpus = tmp_path_factory.getbasetemp() / "fuzzed", ChatLog()
    path.write_text(json.dumps(chats()[0] | {field: value}))
    try:
        corpus.add(path)
        assert (
            sum(len(corpus.conversations(user)) for user in dict(corpus.users()))
            + corpus.dropped.total()
            == 1
        )
    except ValueError as error:
        assert "fuzzed, line 1: " in str(error)


@given(st.lists(st.dictionaries(st.text(), st.text())), st.sampled_from(["\n", "\r\n", "\n \n"]))
def test_lines_come_back_whatever_text_they_hold(rows, ending):
    content = ending.join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig")
    assert [row for _, row in read_lines(io.BytesIO(content), "name")] == rows


def test_too_few_users_is_said_plainly(build, tmp_path):
    write_rows(tmp_path / "log", chats()[:8])
    with pytest.raises(ValueError, match="too few usable users.*--min-conversations"):
        build(tmp_path / "log", domain="chat")


def test_named_corpora_download_once_and_only_whole(build, server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "CONVOKIT", server.root)
    monkeypatch.setattr(download, "PRISM", server.root)
    shutil.make_archive(tmp_path / "corpus", "zip", SAMPLE / "reddit")
    files = {
        "/subreddit-groupings.txt": b"AmISexyMale~-~AmericanPolitics\nthisishumane~-~timelapse\n",
        "/corpus-zipped/thisishumane~-~timelapse/tifu.corpus.zip": (
            tmp_path / "corpus.zip"
        ).read_bytes(),
        "/conversations.jsonl": (SAMPLE / "chat/conversations.jsonl").read_bytes(),
    }
    server.files = {path: (content[:20], len(content)) for path, content in files.items()}
    with pytest.raises(ValueError, match="could not download"):
        build("prism", domain="chat")
    server.files, server.requests = {path: (c, len(c)) for path, c in files.items()}, []
    for _ in range(2):
        assert build("convokit:tifu") == build()
        assert build("prism", domain="chat") == build(domain="chat")
    assert server.requests == list(files)
    with pytest.raises(ValueError, match="no subreddit 'Tifu'"):
        build("convokit:Tifu")


def test_the_converters_write_what_the_readers_read(tmp_path):
    reply = {"text": "deep", "author": "ann", "created": 3}
    comment = {"text": "top", "author": None, "created": 2, "replies": {"c2": reply}}
    thread = {
        "sid": "s",
        "title:": "T",
        "text": "body",
        "author": "op",
        "created": 1,
        "comments": {"c1": comment},
    }
    dialogue = [{"role": role, "message": role} for role in ("Assistant", "User") * 2]
    write_rows(tmp_path / "dat/Sub/s.json", [thread])
    write_rows(
        tmp_path / "laps/a.json", [[{"worker_id": "7", "sessions": [{"dialogue": dialogue}]}]]
    )
    convert_reddit_college.convert(tmp_path / "dat", tmp_path / "forum")
    convert_laps.convert(tmp_path / "laps", tmp_path / "log")
    threads, log = ConvoKit(), ChatLog()
    threads.add(tmp_path / "forum")
    log.add(tmp_path / "log")
    (found,) = threads.conversations("ann")
    assert [turn["text"] for turn in found.turns] == [
        "T\nbody",
        "top",
        "deep",
    ] and found.subreddit == "Sub"
    assert log.conversations("7")[0].targets == [3]
