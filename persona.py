"""Induce one five-field persona for each user, from their own messages in their history alone.

    python persona.py --domain reddit

A small model cannot be trusted with JSON, so each field is a question of its own.
"""

from config import Config
from files import Row, read_rows, write_rows
from reward import shares_run
from run import SPLITS, Run, command
lazy from data import prepare_data
lazy from llm import connect, write_checked
lazy from llm_base import Question, user
lazy from parallel import say
lazy from prompt import own_turns, show_history

COPIED_RUN = 8  # words in a row that make a field a quotation

# Each field's question, and the first words of its answer.
FIELDS = {
    "values": ("What do I care about?", "I care about"),
    "verbal_quirks": ("What habits of wording do I have?", "I tend to"),
    "expression_style": ("What is my tone?", "My tone is"),
    "length_prior": ("How long are my messages?", "My messages are"),
    "background": ("What have I said of my own life?", "I"),
}

PROMPT = """\
My messages:
{messages}

Answer as me, in at most {words} words. Give lasting traits only. Do not quote me or guess my age, \
gender or origin. If the messages do not show it, say "unknown".
{question}"""


def questions_about(history: list[list[Row]], cfg: Config) -> list[Question]:
    messages = show_history([own_turns(history)], cfg.history_chars)
    return [
        Question(
            user(PROMPT.format(messages=messages, words=cfg.persona_words, question=text)), start
        )
        for text, start in FIELDS.values()
    ]


def prepare_personas(run: Run) -> None:
    if run.cfg.representation == "history" or run.has("persona"):
        return
    rows = (*read_rows(run.out / "data" / f"{split}.jsonl") for split in SPLITS)
    histories = {row["user_id"]: row["history"] for row in rows}
    say(f"Writing personas for {len(histories)} users")
    questions = [q for history in histories.values() for q in questions_about(history, run.cfg)]
    sources = [" ".join(t["text"] for turns in h for t in turns) for h in histories.values()]
    answers = write_checked(
        connect(run, "inductor"),
        questions,
        run.cfg.persona_words,
        lambda at, text: not shares_run(text, sources[at // len(FIELDS)], COPIED_RUN),
    )
    if not any(answers):
        raise ValueError(
            "the inductor gave no usable answer: see usage.json, or raise --api-tokens"
        )
    known = (
        "unknown" if not a or a.lower().strip(' ."').endswith("unknown") else a for a in answers
    )
    personas = [
        {"user_id": u, "persona": {name: next(known) for name in FIELDS}} for u in histories
    ]
    say(f"  {answers.count(None)} of {len(answers)} fields failed or kept quoting, and are unknown")
    run.record("persona")
    write_rows(run.product("persona"), personas)


def main(run: Run) -> None:
    if run.cfg.representation == "history":
        raise ValueError("this run uses no persona: choose --representation persona or both")
    prepare_data(run)
    prepare_personas(run)
    say(f"Personas are in {run.product('persona')}")


if __name__ == "__main__":
    command(__doc__, main)
