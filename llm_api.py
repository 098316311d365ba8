"""A helper model behind an OpenAI-compatible URL."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from typing import Any, cast

lazy import openai  # optional

from chat import Messages
from config import flag
from llm_base import LLM, Question, Style, user
from reward import parse_rating
from run import Run

RETRIES = 4
NO_KEY = "no-key"  # local servers need none, but the client wants one


class Unreachable(ValueError):
    """The server did not answer, retries included."""


class ApiModel(LLM):
    rating_method = "the last 'Rating: N' of the answer"

    def __init__(self, run: Run, role: str, name: str, url: str) -> None:
        super().__init__(run, role, name)
        if not find_spec("openai"):
            raise ValueError(f"{flag(role)}-url needs the API client: pip install openai")
        try:
            self.options = {"max_completion_tokens": run.cfg.api_tokens} | json.loads(
                run.cfg.api_options
            )
        except ValueError, TypeError:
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
