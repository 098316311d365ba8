"""The policy's prompt, and parsing what it writes.

A conversation is a list of turns, {"speaker": "me" | "op" | "other" | "assistant", "text": ...}.
A row has a `context` (one conversation), a `history` (several) and perhaps a `persona`.
"""

from dataclasses import replace
from typing import NamedTuple

from chat import Chat, Messages
from config import Config
from files import Row
from sample import Completion

type Turns = list[dict[str, str]]
SPEAKERS = {"me": "Me", "op": "OP", "other": "Other", "assistant": "Assistant"}
INSTRUCTION = "Play the person called Me. Write only their next message."
INSTRUCTION_WITH_REASONING = "Play the person called Me. Think for one line, then reply."
MARKER = "Reply:"
USEFUL_CHARS = 100  # a turn cut shorter than this says too little to be worth its place


def clip(text: str, limit: int) -> str:
    """Keep the start and the end, cut at spaces where there are any."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 2 // 3], text[len(text) - limit // 3 :]
    return f"{head.rpartition(' ')[0] or head} … {tail.partition(' ')[2] or tail}"


def fair_limit(lengths: list[int], budget: int) -> int:
    """The limit at which clipping only the longest texts meets the budget."""
    for index, length in enumerate(sorted(lengths)):
        if length > (limit := budget // (len(lengths) - index)):
            return limit
        budget -= length
    return max(lengths, default=0)


def line(label: str, text: str) -> str:
    """Further lines are indented, so that no user's text can pose as a speaker or a heading."""
    return f"{label}: " + "\n  ".join(part for part in text.splitlines() if part.strip())


def transcript(turns: Turns, limit: int | None = None) -> str:
    texts = (turn["text"] if limit is None else clip(turn["text"], limit) for turn in turns)
    return "\n".join(
        line(SPEAKERS[t["speaker"]], text) for t, text in zip(turns, texts, strict=True)
    )


def lengths_of(turns: Turns) -> list[int]:
    return [len(turn["text"]) for turn in turns]


def own_turns(history: list[Turns]) -> Turns:
    return [turn for turns in history for turn in turns if turn["speaker"] == "me"]


def show_context(context: Turns, budget: int) -> str:
    """Too long, it keeps its opening and its latest turns, and clips the longest of them."""
    if sum(lengths_of(context)) > budget:
        context = context[:1] + context[1:][-max(1, budget // USEFUL_CHARS - 1) :]
    return transcript(context, fair_limit(lengths_of(context), budget))


def show_history(history: list[Turns], budget: int) -> str:
    """Too long, its turns are clipped; far too long, only the user's own latest words stay."""
    lengths = [*lengths_of(turns) for turns in history]
    limit = fair_limit(lengths, budget)
    if sum(lengths) <= budget or limit >= 2 * USEFUL_CHARS:
        return "\n\n".join(transcript(turns, limit) for turns in history)
    own: Turns = []
    room = budget
    for turn in reversed(own_turns(history)):
        if (room := room - min(len(turn["text"]), USEFUL_CHARS, max(budget, 1))) < 0:
            break
        own.insert(0, turn)
    return transcript(own, fair_limit(lengths_of(own), budget))


def describe(row: Row, cfg: Config) -> str:
    """Everything that the policy is told about a row."""
    sections = {}
    if cfg.representation != "history":
        fields = (row.get("persona") or {}).items()
        known = [line(name.replace("_", " "), text) for name, text in fields if text != "unknown"]
        sections["About me"] = "\n".join(known)
    if cfg.representation != "persona":
        sections["My earlier conversations"] = show_history(row["history"], cfg.history_chars)
    sections["The conversation now"] = show_context(row["context"], cfg.context_chars) or "(empty)"
    return "\n\n".join(f"# {title}\n{text}" for title, text in sections.items() if text)


def policy_messages(row: Row, cfg: Config) -> Messages:
    instruction = INSTRUCTION_WITH_REASONING if cfg.reasoning else INSTRUCTION
    return [
        {"role": "system", "content": instruction},
        {"role": "user", "content": describe(row, cfg)},
    ]


def fit(row: Row, cfg: Config, chat: Chat, limit: int) -> tuple[list[int], Config]:
    """The prompt's ids within `limit`, and the settings that made them fit.

    History goes first, then context. The ids are never cut, so the template stays whole.
    """
    while len(ids := chat.prompt(policy_messages(row, cfg))) > limit:
        if cfg.history_chars:
            shorter = cfg.history_chars * 3 // 4
            cfg = replace(cfg, history_chars=shorter if shorter >= USEFUL_CHARS else 0)
        elif cfg.context_chars > USEFUL_CHARS:
            cfg = replace(cfg, context_chars=cfg.context_chars * 3 // 4)
        else:
            raise ValueError(
                f"a prompt needs {len(ids)} tokens, over {limit}: raise --prompt-tokens"
            )
    return ids, cfg


def policy_prompt(row: Row, cfg: Config, chat: Chat) -> list[int]:
    return fit(row, cfg, chat, cfg.prompt_tokens)[0]


def thought_text(thought: str) -> str:
    """What comes before the reply, with reasoning on. Only its end is the marker."""
    return f"Thought: {' '.join(thought.split()).replace(MARKER, 'reply:')}\n{MARKER}"


def target_ids(thought: str | None, reply: str, chat: Chat) -> list[int]:
    """What SFT teaches the policy to write, stop token included."""
    text = reply if thought is None else f"{thought_text(thought)} {reply}"
    return [*chat.encode(text), chat.end_id]


class Output(NamedTuple):
    thought: str
    reply: str  # empty if there is no marker: reasoning is never judged as the reply
    well_formed: bool


def parse(text: str, stopped: bool, reasoning: bool) -> Output:
    thought, reply = "", text
    if reasoning:
        thought, _, reply = text.partition(MARKER)
    thought, reply = thought.strip().removeprefix("Thought:").strip(), reply.strip()
    thinks_again = reasoning and "\nThought:" in reply
    return Output(thought, reply, stopped and bool(reply) and not thinks_again)


def read(completion: Completion, cfg: Config, chat: Chat) -> Output:
    return parse(chat.decode(completion.ids), completion.stopped, cfg.reasoning)
