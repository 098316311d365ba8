"""Ask a model, local or behind an OpenAI-compatible URL: one interface for every helper role."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch

from cache import Cache
from chat import Chat, Messages
from config import flag
from files import digest, read_json, seed_of, write_json
from model import Transformer
from parallel import progress
from reward import parse_rating
from run import Run
from sample import Sampling, sample
from shared_prompt import Ids, common_length, hidden_states, prefill

LOCAL_BATCH = 64  # questions between writes to the cache
RETRIES = 4
NO_KEY = "no-key"  # local servers need none, but the client wants one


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


class LocalModel(LLM):
    rating_method = "expected rating under the next-token distribution"

    def __init__(self, run: Run, role: str, name: str) -> None:
        super().__init__(run, role, name)
        try:
            self.chat = Chat(run.folder(name))
        except ValueError as error:
            raise ValueError(
                f"{error}. If a server has this model, give {flag(role)}-url"
            ) from None
        self.identity = run.revisions[name]

    @cached_property
    def model(self) -> Transformer:
        return self.run.load(self.name)

    def encode(self, question: Question) -> Ids:
        ids = self.chat.prompt(question.messages, question.start)
        if len(ids) > self.model.shape.max_tokens:
            raise ValueError(
                f"a prompt of {len(ids)} tokens is too long for {self.name}: "
                "lower --history-chars or --context-chars"
            )
        return ids

    def answer(
        self, questions: dict[str, Question], style: Style
    ) -> Iterator[dict[str, str | None]]:
        cfg, keys = self.run.cfg, list(questions)
        stop_ids = self.chat.stop_ids | (self.chat.newline_ids if style.one_line else set())
        how = Sampling(style.max_tokens, stop_ids, temperature=style.temperature)
        for start in range(0, len(keys), LOCAL_BATCH):
            batch = keys[start : start + LOCAL_BATCH]
            prompts, seeds = (
                [self.encode(questions[key]) for key in batch],
                list(map(seed_of, batch)),
            )
            groups = sample(self.model, prompts, seeds, how, cfg.batch_tokens, cfg.cache_tokens)
            answers: dict[str, str | None] = {}
            for key, prompt, (completion,) in zip(batch, prompts, groups, strict=True):
                answers[key] = (questions[key].start + self.chat.decode(completion.ids)).strip()
                self.usage.update(prompt_tokens=len(prompt), answer_tokens=len(completion.ids))
            yield answers

    @torch.no_grad()
    def rate(self, groups: Sequence[Sequence[str]]) -> list[list[float]]:
        # Some tokenizers write " 5" as one token and some as two; every one-token spelling counts.
        start = "Rating:" if len(self.chat.encode(" 5")) == 1 else "Rating: "
        spellings = [(self.chat.encode(f"{gap}{n}"), n) for n in range(1, 8) for gap in ("", " ")]
        digits = {ids[0]: rating for ids, rating in spellings if len(ids) == 1}
        values = torch.tensor(list(digits.values()), dtype=torch.float32)
        ratings: list[list[float]] = []
        for group in progress(groups, self.role, leave=False):
            prompts = [self.encode(Question(user(text), start)) for text in group]
            if not prompts:
                ratings.append([])
                continue
            shared = min(common_length(prompts[0], prompt) for prompt in prompts)
            # One more token, whichever: it is the state that predicts it that we want.
            rests = [[*prompt[shared:], 0] for prompt in prompts]
            hidden = hidden_states(self.model, prefill(self.model, [prompts[0][:shared]]), [rests])
            last = hidden[torch.tensor([len(rest) for rest in rests]).cumsum(0) - 1]
            logits = last.float() @ self.model.lm_head.weight[list(digits)].float().T
            ratings.append((logits.softmax(dim=-1).cpu() @ values).tolist())
            self.usage.update(calls=len(prompts), prompt_tokens=shared + sum(map(len, rests)))
        self.save_usage()
        return ratings


class Unreachable(ValueError):
    """The server did not answer, retries included."""


class ApiModel(LLM):
    rating_method = "the last 'Rating: N' of the answer"

    def __init__(self, run: Run, role: str, name: str, url: str) -> None:
        super().__init__(run, role, name)
        try:
            import openai
        except ImportError:
            raise ValueError(f"{flag(role)}-url needs the API client: pip install openai") from None
        try:
            self.options = {"max_completion_tokens": run.cfg.api_tokens} | json.loads(
                run.cfg.api_options
            )
        except (ValueError, TypeError):
            raise ValueError("--api-options must be a JSON object") from None
        self.url, self.identity = url, (url, name, self.options)
        self.key_name = f"{role.upper()}_API_KEY"
        key = os.environ.get(self.key_name) or os.environ.get("OPENAI_API_KEY", "")
        self.key = key.strip() or NO_KEY
        self.client = openai.OpenAI(
            base_url=url, api_key=self.key, timeout=run.cfg.api_timeout, max_retries=RETRIES
        )

    def stop(self, cause: object) -> str:
        cause = str(cause).replace(self.key, "[key]")[:300]  # servers echo keys in their errors
        if self.key == NO_KEY:
            cause += f" (neither {self.key_name} nor OPENAI_API_KEY is set)"
        return f"the {self.role.replace('_', ' ')} {self.name!r} at {self.url} failed: {cause}"

    def request(self, messages: Messages, temperature: float) -> Any:
        """One response. The client retries, and obeys Retry-After, except inside an HTTP 200."""
        import openai

        options = {"temperature": temperature} | self.options
        body: Any = {name: value for name, value in options.items() if value is not None}
        for attempt in range(RETRIES + 1):
            try:
                response = self.client.chat.completions.create(
                    model=self.name, messages=cast(Any, messages), extra_body=body
                )
            except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
                advice = f"HTTP {error.status_code}. Check {self.key_name} or OPENAI_API_KEY"
                raise ValueError(self.stop(advice)) from None
            except (openai.OpenAIError, json.JSONDecodeError) as error:
                raise Unreachable(self.stop(error)) from None
            if getattr(response, "choices", None):
                return response
            time.sleep(0.25 * 2**attempt)
        raise Unreachable(self.stop(getattr(response, "error", "its answer has no choices")))

    def check(self) -> None:
        """Raise unless the server answers a trivial question."""
        self.request(user("Answer with the one word OK."), 0.0)

    def call(self, question: Question, style: Style) -> Any:
        for _ in range(2):
            try:
                return self.request(question.messages, style.temperature)
            except Unreachable:
                self.check()  # a dead server stops the run; a live one may just refuse this prompt
        return None

    def answer(
        self, questions: dict[str, Question], style: Style
    ) -> Iterator[dict[str, str | None]]:
        pool = ThreadPoolExecutor(self.run.cfg.api_workers)
        calls = {
            pool.submit(self.call, question, style): key for key, question in questions.items()
        }
        fatal = None
        try:
            for call in as_completed(calls):
                if call.cancelled():
                    continue
                if error := call.exception():  # start no more, but keep what is being paid for
                    fatal = error
                    for other in calls:
                        other.cancel()
                else:
                    yield {calls[call]: self.text_of(call.result())}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if fatal:
            raise fatal

    def text_of(self, response: Any) -> str | None:
        if response is None:
            return None
        if usage := response.usage:
            self.usage["prompt_tokens"] += usage.prompt_tokens or 0
            self.usage["answer_tokens"] += usage.completion_tokens or 0
        choice = response.choices[0]
        content = getattr(choice.message, "content", None)
        # Thinking may lack its opening tag, so an answer that was cut off could be all thinking.
        if not isinstance(content, str) or choice.finish_reason == "length":
            return None
        text = content.rpartition("</think>")[2].strip()
        return None if "<think>" in text else text.encode(errors="replace").decode()

    def rate(self, groups: Sequence[Sequence[str]]) -> list[list[float]]:
        questions = [Question(user(text)) for group in groups for text in group]
        answers = iter(self.ask(questions, Style(0), lambda _, text: parse_rating(text) >= 1))
        return [[parse_rating(next(answers)) for _ in group] for group in groups]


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
