"""A checkpoint's tokenizer and its own chat template, with thinking off."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

type Messages = list[dict[str, str]]

# Text such as "<|im_end|>" inside a message must not become the control token. We break it with
# this non-character; the tokenizer looks for control tokens first, and only then removes it.
BREAK = "\ufdd0"


def refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refused the prompt: {message}")


class Chat:
    def __init__(self, folder: Path) -> None:
        def optional(name: str) -> dict[str, Any]:
            return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

        spec = json.loads((folder / "tokenizer.json").read_bytes())
        for token in spec["added_tokens"]:
            token["normalized"] = False
        unbreak = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [unbreak, spec["normalizer"]] if spec["normalizer"] else [unbreak]
        spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}}
        self.tokenizer = Tokenizer.from_str(
            json.dumps(spec | {"truncation": None, "padding": None})
        )
        if hasattr(self.tokenizer, "compile"):  # 1.0; beside transformers, pip installs 0.23
            self.tokenizer = self.tokenizer.compile()
        controls = [re.escape(token["content"]) for token in spec["added_tokens"]]
        self.controls = re.compile(f"(?={'|'.join(controls) or '(?!)'})(.)", re.DOTALL)

        settings = optional("tokenizer_config.json")
        self.special = {
            name: value["content"] if isinstance(value, dict) else value
            for name in ("bos_token", "eos_token")
            if (value := settings.get(name))
        }
        file = folder / "chat_template.jinja"
        source = file.read_text() if file.exists() else settings.get("chat_template")
        if not isinstance(source, str) or "eos_token" not in self.special:
            raise ValueError(f"{folder} has no chat template or end token: use an instruct model")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.template = sandbox.from_string(source, {"raise_exception": refuse, **self.special})

        (self.end_id,) = self.encode_rendered(self.special["eos_token"])
        self.stop_ids = {self.end_id}
        for name in ("config.json", "generation_config.json"):
            ids = optional(name).get("eos_token_id")
            self.stop_ids.update([ids] if isinstance(ids, int) else ids or [])

    def as_text(self, text: str) -> str:
        return self.controls.sub(rf"\1{BREAK}", text)

    def render(self, messages: Messages) -> str:
        """The prompt as text, ending where the assistant starts to write."""
        safe = [message | {"content": self.as_text(message["content"])} for message in messages]
        return self.template.render(
            messages=safe, add_generation_prompt=True, enable_thinking=False
        )

    def encode_rendered(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, text: str) -> list[int]:
        """Plain text: it never yields a control token."""
        return self.encode_rendered(self.as_text(text))

    def prompt(self, messages: Messages, start: str = "") -> list[int]:
        """The prompt's ids, with the assistant's first words written for it, if any."""
        return self.encode_rendered(self.render(messages) + self.as_text(start))

    def decode(self, ids: list[int]) -> str:
        kept = [token for token in ids if token not in self.stop_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=False)

    @cached_property
    def newline_ids(self) -> set[int]:
        tokens = range(self.tokenizer.get_vocab_size())
        return {token for token in tokens if "\n" in self.tokenizer.decode([token])}
