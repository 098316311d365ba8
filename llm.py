"""Ask a model, local or behind an OpenAI-compatible URL: one interface for every helper role."""

import re
from collections.abc import Callable, Sequence

from cache import Cache
from files import digest
from llm_api import ApiModel
from llm_base import LLM, Question, Style
from llm_local import LocalModel
from run import Run


def connect(run: Run, role: str, name: str | None = None, url: str | None = None) -> LLM:
    """The model in a role, by default as the settings name it. Nothing is loaded or asked yet."""
    name = name or getattr(run.cfg, role) or run.cfg.helper
    url = getattr(run.cfg, f"{role}_url") if url is None else url
    return ApiModel(run, role, name, url) if url else LocalModel(run, role, name)


def check_reachable(run: Run, role: str, name: str | None = None) -> None:
    """Fail now rather than after hours. A server that has answered this run is not asked again."""
    model, cache = connect(run, role, name), Cache(run.out)
    if isinstance(model, ApiModel) and not cache.get([key := digest(role, model.identity)]):
        model.check()
        cache.put({key: "reachable"})


def write_checked(
    model: LLM, questions: Sequence[Question], max_words: int, passes: Callable[[int, str], bool]
) -> list[str | None]:
    """One short line for each question, redone until it `passes`; None if no attempt does."""
    style = Style(max_tokens=max_words * 4 // 3 + 2, temperature=0.7, one_line=True)
    lines: list[str | None] = [None] * len(questions)
    for attempt in range(model.run.cfg.attempts):
        todo = [at for at, line in enumerate(lines) if line is None]
        answers = model.ask([questions[at]._replace(draw=attempt) for at in todo], style)
        for at, answer in zip(todo, answers, strict=True):
            line = finish_line(" ".join((answer or "").split()))
            if line and passes(at, line):
                lines[at] = line
    return lines


def finish_line(text: str) -> str:
    """A line that ran into the token limit, cut back to a whole sentence or else a whole clause.

    A policy that is taught lines which trail off does not learn where its thought ends.
    """
    for pattern in (r".*[.!?。！？]['\")]*(?= |$)", r".{20,}(?=[,;] )", r".+"):
        if match := re.match(pattern, text):
            return match[0] + "." * match[0][-1].isalnum()
    return ""
