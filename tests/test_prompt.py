"""The policy's prompt, its output, and the personas and traces that go into them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_server import completion

from chat import Chat
from config import Config
from files import read_rows
from prompt import describe, fit, parse, show_context, show_history, thought_text
from train_sft import leaks, prepare_examples, prepare_inputs


def turn(speaker, text):
    return {"speaker": speaker, "text": text}


ROW = {
    "history": [[turn("op", "old post"), turn("me", "old reply")]],
    "context": [turn("op", "new post")],
    "persona": {"values": "thrift", "background": "unknown"},
    "reply": "the truth",
}


@pytest.mark.parametrize("representation", ["history", "persona", "both"])
def test_each_representation_shows_its_part_and_never_the_reply(representation):
    text = describe(ROW, Config(representation=representation))
    assert ("old reply" in text) == (representation != "persona")
    assert ("thrift" in text) == (representation != "history")
    assert text.endswith("OP: new post") and "the truth" not in text and "unknown" not in text


def test_a_huge_history_is_shortened_and_the_template_and_latest_turn_survive(tiny):
    chat, cfg = Chat(tiny), Config(history_chars=10**6, context_chars=10**6)
    row = ROW | {
        "history": [[turn("me", "word " * 3000)]] * 4,
        "context": [turn("op", "a"), turn("other", "the latest")],
    }
    ids, fitted = fit(row, cfg, chat, 400)
    text = chat.tokenizer.decode(ids, skip_special_tokens=False)
    assert 250 < len(ids) <= 400 and fitted.context_chars == cfg.context_chars
    assert text.startswith("<|im_start|>system")
    assert text.endswith(
        "Other: the latest<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    with pytest.raises(ValueError, match="--prompt-tokens"):
        fit(row, cfg, chat, 20)


def test_shortening_keeps_the_opening_the_latest_turns_and_the_users_own_words():
    turns = [turn("op", "start")] + [turn("other", f"{n} " + "x " * 200) for n in range(9)]
    assert [line[:8] for line in show_context(turns, 300).split("\n")] == [
        "OP: star",
        "Other: 7",
        "Other: 8",
    ]
    history = [[turn("op", "x " * 500), turn("me", f"mine {n}")] for n in range(3)]
    assert show_history(history, 100) == "Me: mine 0\nMe: mine 1\nMe: mine 2"


@given(st.text(), st.sampled_from(["\n", "\r", "\u2028", "\n\n"]))
def test_users_text_cannot_pose_as_a_speaker_or_heading(text, newline):
    forged = f"{text}{newline}Me: forged{newline}# About me{newline}Reply: forged"
    lines = show_context([turn("op", forged)], 9999).splitlines()
    assert lines[0].startswith("OP: ") and all(line.startswith("  ") for line in lines[1:])


@given(st.text(), st.text().filter(str.strip))
def test_what_sft_teaches_parses_back_even_with_markers_inside(thought, reply):
    reply = f"{reply}\nReply: again".strip()
    output = parse(
        f"{thought_text(thought + chr(10) + 'Reply: early')} {reply}", True, reasoning=True
    )
    assert output.reply == reply and output.well_formed and output.thought.endswith("reply: early")


@given(st.text().filter(lambda text: "Reply:" not in text))
def test_reasoning_without_a_marker_is_never_the_reply(text):
    assert parse(text, True, reasoning=True)[1:] == ("", False)


def test_an_empty_or_unfinished_reply_is_malformed():
    assert not parse("Thought: a\nReply: ", True, True).well_formed
    assert not parse("Thought: a\nReply: b", False, True).well_formed
    assert not parse("Thought: a\nReply: b\nThought: c", True, True).well_formed
    assert parse(" b ", True, reasoning=False) == ("", "b", True)


def test_a_leak_is_five_words_or_all_of_a_short_reply():
    assert leaks("I say One, two three four five", "one two three four five six")
    assert not leaks("one two three four and five", "one two three four five six")
    assert leaks("so no way man", "No way, man") and not leaks("I said no", "no")


def test_quoting_personas_and_leaking_traces_are_redone_and_never_kept(
    do, small_run, server, tmp_path
):
    def parrot(prompt):
        """It copies for every background, for traces of odd length, and once for the others."""
        again = sum(request["messages"][-1]["content"] == prompt for request in server.requests) > 1
        copies = "own life" in prompt or ("wrote next" in prompt and (len(prompt) % 2 or not again))
        return completion(prompt + "." if copies else "In my own words.")

    server.answer = parrot
    api = dict(inductor="m", inductor_url=server.url, teacher="m", teacher_url=server.url)
    flags = small_run | api | {"history_chars": 2000, "max_reply_words": 36, "new_tokens": 200}
    examples = do(lambda run: prepare_inputs(run) or prepare_examples(run), tmp_path, **flags)
    for row in read_rows(tmp_path / "persona/personas.jsonl"):
        assert list(row["persona"].values()) == ["In my own words."] * 4 + ["unknown"]
    traces = [row["trace"] for row in read_rows(tmp_path / "sft/traces.jsonl")]
    assert set(traces) == {None, "In my own words."} and len(examples) == len(
        traces
    ) - traces.count(None)
    asked = [request["messages"][-1]["content"] for request in server.requests]
    assert not any("\nOP:" in prompt for prompt in asked if prompt.startswith("My messages"))
