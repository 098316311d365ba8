"""What every helper model does: questions in, answers out, cached and counted."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cache import Cache
from chat import Messages
from files import digest, read_json, write_json
from parallel import progress
from run import Run


class Question(NamedTuple):
    messages: Messages
    start: str = ""  # first words that set a small local model on its way; APIs go without
    draw: Any = 0  # the same question is answered anew for each draw


class Style(NamedTuple):
    max_tokens: int  # for a local model; an API model may think first, and gets --api-tokens
    temperature: float = 0.0
    one_line: bool = False


def user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


class LLM:
    identity: object  # with the question and style, all that an answer depends on
    rating_method: str

    def __init__(self, run: Run, role: str, name: str) -> None:
        self.run, self.role, self.name = run, role, name
        self.cache: Cache | None = Cache(run.out)
        self.usage: Counter[str] = Counter()

    def answer(
        self, questions: dict[str, Question], style: Style
    ) -> Iterator[dict[str, str | None]]:
        """Answers by key, a few at a time, as they come. None is a failure."""
        raise NotImplementedError

    def rate(self, groups: Sequence[Sequence[str]]) -> list[list[float]]:
        """A rating from 1 to 7, or NaN, for each prompt. A group's prompts begin alike."""
        raise NotImplementedError

    def ask(
        self,
        questions: Sequence[Question],
        style: Style,
        usable: Callable[[int, str], bool] | None = None,
    ) -> list[str | None]:
        """Each answer, or None. Answers are cached; failures are counted, and not cached."""
        keys = [digest(self.identity, self.run.cfg.seed, question, style) for question in questions]
        index = {key: at for at, key in enumerate(keys)}
        known = self.cache.get(keys) if self.cache else {}
        missing = {key: questions[at] for key, at in index.items() if key not in known}
        self.usage["cached"] += len(known)
        try:
            with progress(missing, self.role, leave=False) as bar:
                for answers in self.answer(missing, style) if missing else []:
                    good = {
                        key: text
                        for key, text in answers.items()
                        if text is not None and (usable is None or usable(index[key], text))
                    }
                    if self.cache:
                        self.cache.put(good)
                    known |= good
                    self.usage.update(calls=len(answers), failures=len(answers) - len(good))
                    bar.update(len(answers))
        finally:
            self.save_usage()
        return [known.get(key) for key in keys]

    def save_usage(self) -> None:
        if self.cache:
            path, label = self.run.out / "usage.json", f"{self.role}: {self.name}"
            totals = read_json(path) if path.exists() else {}
            self.usage.update(totals.get(label))
            write_json(path, totals | {label: self.usage})
            self.usage = Counter()
