"""Use a trained simulator: what would this person say next?

python simulate.py --context "Is a bread machine worth it?" --history "nah. just use a bowl"
python simulate.py --input rows.jsonl --output replies.jsonl
python simulate.py --domain chat --interactive
python simulate.py --domain chat --context "how do i boil an egg" --assistant MODEL --turns 3
"""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from config import check_url
from corpus import as_object, as_text
from files import Row, located, read_lines, seed_of, write_rows
from run import Run, make_parser, plainly, settings_for
lazy from chat import Chat, Messages
lazy from chat_corpus import turns_of
lazy from generate import temperature_of
lazy from llm import connect
lazy from llm_base import Question, Style
lazy from prompt import SPEAKERS, Turns, policy_prompt, read
lazy from report import printable
lazy from sample import Sampling, sample
lazy from training import load_policy

ATTEMPTS = 8  # at a well-formed reply


def as_turns(value: Any, speaker: str) -> Turns:
    """Plain text by `speaker`, a list of {speaker, text} turns, or OpenAI-style messages."""
    if not isinstance(value, list):
        text = as_text(value, "a conversation that is not a list")
        return [{"speaker": speaker, "text": text}] if text else []
    if not all("speaker" in as_object(turn, "each turn") for turn in value):
        return turns_of(value)
    turns = [{key: as_text(turn[key], key) for key in ("speaker", "text")} for turn in value]
    for turn in turns:
        turn["speaker"] = turn["speaker"].lower()
        if turn["speaker"] not in SPEAKERS:
            raise ValueError(f"a speaker must be one of {', '.join(SPEAKERS)}")
    return turns


class Simulator:
    """A run folder's policy: `turing`, `sft`, or any other in it. `settings`: `device`, `dtype`."""

    def __init__(
        self,
        folder: str | Path,
        name: str = "turing",
        seed: int = 0,
        temperature: float | None = None,
        **settings: Any,
    ) -> None:
        stage = {} if name == "sft" else {"name": name}
        self.run = Run(settings_for(settings | stage | {"out": str(folder)}))
        self.cfg, self.name, self.seed, self.draws = self.run.cfg, name, seed, 0
        if temperature is None:
            temperature = temperature_of(self.run, name)
        if not temperature >= 0:
            raise ValueError(f"the temperature must be at least 0, not {temperature}")
        self.model = load_policy(self.run, name)
        self.chat = Chat(self.run.folder(self.cfg.model))
        self.how = Sampling(self.cfg.new_tokens, self.chat.stop_ids, temperature=temperature)

    def as_row(self, given: Row) -> Row:
        history, persona = given.get("history") or [], given.get("persona") or {}
        history = history if isinstance(history, list) else [history]
        if history and all(isinstance(turn, dict) for turn in history):
            history = [history]  # one conversation
        persona = persona if isinstance(persona, dict) else {"background": persona}
        reads = self.cfg.representation
        if (reads == "history" and persona and not history) or (
            reads == "persona" and history and not persona
        ):
            raise ValueError(f"this policy was trained to read a {reads}, and none is given")
        return {
            "context": as_turns(
                given["context"], "op" if self.cfg.domain == "reddit" else "assistant"
            ),
            "history": [as_turns(conversation, "me") for conversation in history],
            "persona": {name: as_text(text, name) for name, text in persona.items()},
        }

    def replies(self, rows: Sequence[Row]) -> list[str | None]:
        """For rows of `context`, `history` and `persona`; None where no attempt was well formed."""
        cfg = self.cfg
        prompts = [policy_prompt(self.as_row(row), cfg, self.chat) for row in rows]
        replies: list[str | None] = [None] * len(rows)
        for _ in range(ATTEMPTS):
            self.draws += 1
            todo = [at for at, reply in enumerate(replies) if reply is None]
            seeds = [seed_of(self.seed, self.draws, at) for at in todo]
            some = [prompts[at] for at in todo]
            groups = sample(self.model, some, seeds, self.how, cfg.batch_tokens, cfg.cache_tokens)
            for at, (completion,) in zip(todo, groups, strict=True):
                output = read(completion, cfg, self.chat)
                replies[at] = output.reply if output.well_formed else None
        return replies

    def reply(self, context: Any, history: Any = None, persona: Any = None) -> str:
        """The person's next message, without the reasoning."""
        (reply,) = self.replies([{"context": context, "history": history, "persona": persona}])
        if reply is None:
            raise ValueError(f"the policy wrote no well-formed reply in {ATTEMPTS} attempts")
        return reply

    def converse(
        self,
        assistant: Callable[[Messages], str],
        opening: str = "",
        turns: int = 3,
        history: Any = None,
        persona: Any = None,
    ) -> Messages:
        """`turns` exchanges with an assistant. The person starts with `opening`, if given."""
        messages: Messages = []
        for _ in range(turns):
            said = opening if opening and not messages else self.reply(messages, history, persona)
            messages.append({"role": "user", "content": said})
            messages.append({"role": "assistant", "content": assistant(list(messages))})
        return messages


def batch(simulator: Simulator, path: Path) -> list[Row]:
    rows = []
    with path.open("rb") as stream:
        for where, row in read_lines(stream, path):
            with located(where):
                simulator.as_row(row)
            rows.append(row)
    replies = simulator.replies(rows)
    if failed := replies.count(None):
        print(f"{failed} rows got no well-formed reply, and have null", file=sys.stderr)
    # A run's own rows come with the real reply, which must not be lost or pass as simulated.
    return [
        row | ({"truth": row["reply"]} if "reply" in row else {}) | {"reply": reply}
        for row, reply in zip(rows, replies, strict=True)
    ]


def interact(simulator: Simulator, args: Namespace) -> list[Row]:
    print("You write to the simulated person. An empty line ends the chat.")
    you = "op" if simulator.cfg.domain == "reddit" else "assistant"
    turns: Turns = []
    try:
        while text := input("you: ").strip():
            turns.append({"speaker": you, "text": text})
            turns.append(
                {"speaker": "me", "text": simulator.reply(turns, args.history, args.persona)}
            )
            print(f"simulated: {printable(turns[-1]['text'])}")
    except EOFError, KeyboardInterrupt:
        print()
    return [{"turns": turns}]


def against_assistant(simulator: Simulator, args: Namespace) -> list[Row]:
    if args.assistant_url:
        check_url("--assistant-url", args.assistant_url)
    model = connect(simulator.run, "assistant", args.assistant, args.assistant_url)
    model.cache = None  # a simulator only reads its run folder

    def assistant(messages: Messages) -> str:
        print(f"user: {printable(messages[-1]['content'])}")
        (answer,) = model.ask([Question(messages, draw=args.seed)], Style(256, temperature=0.7))
        if answer is None:
            raise ValueError("the assistant's answer was empty or cut off: raise --api-tokens")
        print(f"assistant: {printable(answer)}")
        return answer

    messages = simulator.converse(
        assistant, args.context or "", args.turns, args.history, args.persona
    )
    return [{"messages": messages, "assistant": args.assistant}]


def main() -> None:
    shared = ["domain", "out", "device", "dtype", "api_tokens", "api_timeout", "api_options"]
    parser = make_parser(__doc__, shared)
    parser.add_argument("--name", "--reward", default="turing", help="the policy, or sft [turing]")
    parser.add_argument("--context", help="the message to answer; with --assistant, the opening")
    parser.add_argument("--history", nargs="+", help="earlier messages by this person")
    parser.add_argument("--persona", help="a description of this person, in the first person")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--input", type=Path, help="JSON Lines of context, history and persona")
    mode.add_argument("--interactive", action="store_true", help="chat in the terminal")
    mode.add_argument("--assistant", help="a model to hold a conversation with")
    parser.add_argument("--assistant-url", default="", help="its OpenAI-compatible URL")
    parser.add_argument("--turns", type=int, default=3, help="exchanges with the assistant [3]")
    parser.add_argument("--output", type=Path, help="a new JSON Lines file to save to")
    parser.add_argument("--temperature", type=float, help="default: the evaluation's")
    parser.add_argument("--seed", type=int, default=0, help="seed of the sampling [0]")
    args = parser.parse_args()
    if not (args.context or args.input or args.interactive or args.assistant):
        parser.error("give --context, --input, --interactive or --assistant")
    if args.output and args.output.exists():
        raise ValueError(f"{args.output} exists: choose another --output")
    settings = {name: value for name, value in vars(args).items() if name in shared}
    folder = settings.pop("out", f"runs/{settings.get('domain', 'reddit')}")
    simulator = Simulator(folder, args.name, args.seed, args.temperature, **settings)

    if args.input:
        rows = batch(simulator, args.input)
    elif args.interactive:
        rows = interact(simulator, args)
    elif args.assistant:
        rows = against_assistant(simulator, args)
    else:
        reply = simulator.reply(args.context, args.history, args.persona)
        rows = [{"context": args.context, "reply": reply}]
        print(printable(reply))
    marked = [row | {"simulated": True, "simulator": args.name} for row in rows]
    if args.output:
        write_rows(args.output, marked)
    elif args.input:
        print("\n".join(map(json.dumps, marked)))


if __name__ == "__main__":
    plainly(main)
