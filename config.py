"""Every setting, the presets, and the command line that all the scripts share."""

import argparse
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin
from urllib.parse import urlsplit


def setting(default: Any, stages: str, text: str, **limits: Any) -> Any:
    """`stages` are those whose results depend on it; `limits` are `choices`, `least`, `most`."""
    return field(default=default, metadata={"stages": stages.split(), "help": text, **limits})


@dataclass(frozen=True)
class Config:
    """The defaults are the `quick` preset."""

    domain: str = setting("reddit", "data", "kind of conversation", choices=("reddit", "chat"))
    preset: str = setting("quick", "data", "size of the run", choices=("quick", "small", "paper"))
    out: str = setting("", "", "run folder (default: runs/<domain>)")
    seed: int = setting(0, "data", "seed of the splits and of every later stage")

    data: tuple[str, ...] = setting((), "data", "files, folders, convokit:<Subreddit> or prism")
    held_out: tuple[str, ...] = setting((), "data", "subreddits whose users are the test users")
    test_share: float = setting(0.2, "data", "share of test users, without --held-out", most=1)
    min_conversations: int = setting(8, "data", "conversations that a user must have", least=3)
    max_reply_words: int = setting(36, "data", "drop rows with a longer reply (0: keep all)")
    rows_per_user: int = setting(8, "data", "most rows from one user (0: all)")
    sft_rows: int = setting(48, "data", "most SFT rows (0: all)")
    rl_rows: int = setting(24, "data", "most RL rows (0: all)")
    val_rows: int = setting(4, "data", "most validation rows (0: all)")
    test_rows: int = setting(40, "data", "most test rows (0: all)")

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "sft", "the policy's base model")
    helper: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "persona sft", "default helper")
    representation: str = setting(
        "both", "sft", "what the policy knows of a user", choices=("history", "persona", "both")
    )
    reasoning: bool = setting(True, "sft", "write a thought before the reply")
    history_chars: int = setting(300, "persona sft", "characters of history shown", least=1)
    context_chars: int = setting(280, "sft", "characters of context shown", least=1)
    prompt_tokens: int = setting(1024, "sft", "most tokens in the policy's prompt", least=1)
    new_tokens: int = setting(128, "sft", "most tokens that the policy writes", least=1)

    inductor: str = setting("", "persona", "model that writes personas (default: the helper)")
    inductor_url: str = setting("", "persona", "OpenAI-compatible URL of the inductor")
    persona_words: int = setting(8, "persona", "most words in a persona field", least=1)
    teacher: str = setting("", "sft", "model that writes traces (default: the helper)")
    teacher_url: str = setting("", "sft", "OpenAI-compatible URL of the teacher")
    trace_words: int = setting(12, "sft", "most words in a trace", least=1)
    attempts: int = setting(3, "persona sft", "tries at a persona field or trace", least=1)

    sft_epochs: float = setting(2.5, "sft", "passes over the SFT rows")
    sft_batch: int = setting(4, "sft", "rows in an SFT step", least=1)
    sft_together: int = setting(4, "sft", "neighbouring rows that are shuffled as one", least=1)
    sft_lr: float = setting(4e-3, "sft", "peak learning rate of the cosine schedule")
    sft_warmup: float = setting(0.05, "sft", "share of steps that warm up", most=1)
    sft_rank: int = setting(16, "sft", "rank of the SFT adapter", least=1)
    sft_alpha: float = setting(32.0, "sft", "alpha of the SFT adapter")
    sft_dropout: float = setting(0.0, "sft", "dropout on the SFT adapter's input", most=0.9)
    sft_tokens: int = setting(8192, "sft", "most tokens in an SFT example", least=1)
    weight_decay: float = setting(0.01, "sft", "AdamW's weight decay, in SFT and RL")
    max_grad_norm: float = setting(1.0, "sft", "gradient clipping, in SFT and RL", least=1e-6)

    reward: str = setting("turing", "rl", "RL reward", choices=("turing", "sim", "logprob"))
    name: str = setting("", "", "this policy's name and subfolder (default: the reward)")
    steps: int = setting(4, "", "RL steps (0: --epochs decides); more continues a finished run")
    epochs: float = setting(3.0, "", "passes over the RL rows, when --steps is 0")
    rl_seed: int = setting(0, "rl", "another seed for RL alone, from the same SFT start")
    prompts: int = setting(2, "rl", "prompts in a step", least=1)
    group: int = setting(4, "rl", "samples for each prompt", least=2)
    lr: float = setting(5e-5, "rl", "learning rate of the first step")
    lr_halved: int = setting(0, "rl", "the rate is lr / (1 + step / this) (0: constant)")
    momentum: float = setting(0.0, "rl", "Adam's beta1; a refitted judge wants no lag", most=0.99)
    average: bool = setting(True, "rl", "the result is a running mean of the steps' adapters")
    rank: int = setting(16, "rl", "rank of the RL adapter", least=1)
    alpha: float = setting(32.0, "rl", "alpha of the RL adapter")
    kl: float = setting(0.1, "rl", "weight of the KL estimate to the SFT policy")
    clip_low: float = setting(0.2, "rl", "the ratio is clipped below at 1 minus this", most=1)
    clip_high: float = setting(0.2, "rl", "the ratio is clipped above at 1 plus this")
    normalise: bool = setting(True, "rl", "divide advantages by the group's standard deviation")
    mask_truncated: bool = setting(False, "rl", "leave out rollouts that hit the token limit")
    temperature: float = setting(0.9, "rl", "sampling temperature in RL", least=0.01)
    top_p: float = setting(1.0, "rl", "nucleus sampling in RL", least=1e-6, most=1)
    top_k: int = setting(0, "rl", "top-k sampling in RL (0: off)")
    presence_penalty: float = setting(0.0, "rl", "taken off the logit of a token already written")
    cap: bool = setting(True, "rl", "cap the Turing rating at 5")
    length_band: bool = setting(True, "rl", "length penalty (default: with the Turing reward)")
    judge: str = setting("fitted", "rl", "training judge: 'fitted', or a model to prompt")
    judge_url: str = setting("", "rl", "OpenAI-compatible URL of the judge")
    controls: int = setting(24, "", "rows on which a prompted judge is tested first (0: skip)")
    reader: str = setting("", "rl", "the fitted judge's frozen model (default: the helper)")
    judge_warmup: int = setting(8, "rl", "rows sampled to fit the judge before step 1", least=1)
    judge_window: int = setting(512, "rl", "latest samples that it remembers", least=1)
    refit: bool = setting(True, "rl", "refit the fitted judge after every step")

    split: str = setting("test", "", "rows to evaluate on", choices=("test", "val"))
    systems: tuple[str, ...] = setting((), "", "policies to evaluate (default: all in the folder)")
    eval_temperature: float = setting(0.9, "", "sampling temperature in evaluation")
    sft_temperature: float = setting(0.0, "", "SFT's own evaluation temperature (0: the same)")
    detector: str = setting("", "", "the detector's frozen model (default: the base model)")
    eval_judge: str = setting("", "", "model that gives the paper's three scores (default: none)")
    eval_judge_url: str = setting("", "", "OpenAI-compatible URL of the evaluation judge")
    prompted: tuple[str, ...] = setting((), "", "prompt-only baselines: 'base' or model names")
    prompted_url: str = setting("", "", "OpenAI-compatible URL of those other than 'base'")
    human_pairs: int = setting(60, "", "pairs on the human test's page", least=1)

    device: str = setting("", "", "cpu, cuda, mps... (default: the GPU, if any)")
    dtype: str = setting("", "", "default: bfloat16 if native", choices=("float32", "bfloat16"))
    batch_tokens: int = setting(4096, "", "tokens in one forward pass", least=1)
    cache_tokens: int = setting(12288, "", "tokens cached while sampling", least=1)
    kept_tokens: int = setting(2560, "", "room for prompts' graphs, kept for the update")
    recompute: bool = setting(False, "", "activation checkpointing: less memory, more time")
    api_workers: int = setting(16, "", "API calls at a time", least=1)
    api_tokens: int = setting(4096, "", "most tokens in an API answer, thinking too", least=1)
    api_timeout: float = setting(300.0, "", "seconds to wait for an API answer", least=0.01)
    api_options: str = setting("{}", "", "JSON merged into API requests; null removes a key")


PAPER_SUBREDDITS = [
    "AmItheAsshole", "AskMen", "AskWomen", "business", "changemyview", "Economics", "Frugal",
    "MaliciousCompliance", "news", "relationship_advice", "relationships", "TrueReddit",
    "tifu", "worldnews",
]  # fmt: skip

# A run applies every layer whose conditions it meets, in this order, over the defaults above.
LAYERS: list[tuple[dict[str, str], dict[str, Any]]] = [
    ({"domain": "chat"}, dict(min_conversations=6)),
    ({"preset": "small"}, dict(
        test_share=0.35, sft_rows=1920, rl_rows=1200, val_rows=400, test_rows=800,
        representation="history", reasoning=False, history_chars=360, context_chars=320,
        new_tokens=80, sft_epochs=1.0, sft_batch=16, sft_lr=1.5e-3,
        steps=80, prompts=8, group=4, lr=2.5e-4, kl=0.03, judge_warmup=400, length_band=False,
        eval_temperature=0.95, cache_tokens=50_000,
    )),
    ({"preset": "paper"}, dict(
        test_share=0.1, max_reply_words=0, rows_per_user=0,
        sft_rows=0, rl_rows=0, val_rows=0, test_rows=0,
        model="Qwen/Qwen3-8B", helper="", persona_words=60, trace_words=120, attempts=10,
        history_chars=50_000, context_chars=25_000, prompt_tokens=12_500, new_tokens=1024,
        sft_epochs=3.0, sft_batch=128, sft_together=1, sft_lr=2e-4,
        sft_rank=64, sft_alpha=128.0, sft_dropout=0.05,
        steps=0, prompts=128, group=4, lr=1e-5, momentum=0.9, average=False,
        rank=64, alpha=32.0, kl=1e-3, judge_warmup=1024, judge_window=8192,
        temperature=0.6, presence_penalty=0.5,
        judge="Qwen/Qwen3.5-397B-A17B", eval_judge="claude-sonnet-4-6",
        batch_tokens=16_384, cache_tokens=140_000, kept_tokens=0, recompute=True,
    )),
    ({"preset": "paper", "domain": "reddit"}, dict(
        data=tuple(f"convokit:{name}" for name in PAPER_SUBREDDITS),
        held_out=("tifu", "worldnews"), eval_temperature=0.4,
    )),
    ({"preset": "paper", "domain": "chat"}, dict(data=("prism",), eval_temperature=0.6)),
    ({"reward": "sim"}, dict(length_band=False)),
    ({"reward": "logprob"}, dict(
        length_band=False, kl=0.0, normalise=False, clip_high=0.28, mask_truncated=True,
    )),
]  # fmt: skip

SETTINGS = {f.name: f for f in fields(Config)}
LOCAL_OR_API = ("inductor", "teacher", "judge", "eval_judge")
RESERVED_NAMES = ("data", "persona", "sft", "eval", "eval_val", "export", "real", "base")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spell(name: str, value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    text = " ".join(value) if isinstance(value, tuple | list) else str(value)
    return f"{flag(name)} {text}" if text else f"no {flag(name)}"


def add_flags(parser: argparse.ArgumentParser, names: list[str]) -> None:
    for name in names:
        spec = SETTINGS[name]
        how: dict[str, Any] = {"type": spec.type, "choices": spec.metadata.get("choices")}
        if spec.type is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif get_origin(spec.type) is tuple:
            how = {"type": get_args(spec.type)[0], "nargs": "+", "action": "extend"}
        default = "" if spec.default in ("", ()) else f" [{spec.default}]"
        text = spec.metadata["help"] + default
        parser.add_argument(flag(name), help=text, default=argparse.SUPPRESS, **how)


def absolute(values: dict[str, Any]) -> dict[str, Any]:
    """Local paths made absolute, so that a run folder opens from any working directory."""

    def resolve(name: str) -> str:
        return str(Path(name).resolve()) if name and Path(name).exists() else name

    values = dict(values)
    for name in ("model", "helper", "reader", "detector", *LOCAL_OR_API):
        if name in values and not values.get(f"{name}_url"):
            values[name] = resolve(values[name])
    if "data" in values:
        values["data"] = tuple(map(resolve, values["data"]))
    return values


def make_config(**given: Any) -> Config:
    """The preset, the domain and the reward supply whatever is not given."""
    values: dict[str, Any] = vars(Config()) | given
    for conditions, layer in LAYERS:
        if conditions.items() <= values.items():
            values |= layer | given
    if "data" in given and "held_out" not in given:
        values["held_out"] = ()  # a preset's held-out subreddits belong to its own data
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    values["out"] = values["out"] or f"runs/{values['domain']}"
    values["name"] = values["name"] or values["reward"]
    values["helper"] = values["helper"] or values["model"]
    cfg = Config(**values)
    validate(cfg)
    return cfg


def validate(cfg: Config) -> None:
    for name, spec in SETTINGS.items():
        value = getattr(cfg, name)
        least, most = spec.metadata.get("least", 0), spec.metadata.get("most", math.inf)
        if spec.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{flag(name)} must be {limits}, not {value}")
        if name.endswith("_url") and value:
            check_url(flag(name), value)
    for role in LOCAL_OR_API:
        if getattr(cfg, f"{role}_url") and getattr(cfg, role) in ("", "fitted"):
            raise ValueError(f"{flag(role)}-url needs {flag(role)} MODEL: the name to ask for")
    if cfg.name.lower() in RESERVED_NAMES or not cfg.name.replace("-", "_").isidentifier():
        raise ValueError(f"--name must be a plain word other than {', '.join(RESERVED_NAMES)}")
    if cfg.reward == "logprob" and not cfg.reasoning:
        raise ValueError(
            "--reward logprob scores the thought before the reply, so it needs --reasoning"
        )
    if cfg.held_out and cfg.domain != "reddit":
        raise ValueError("--held-out names subreddits, so it needs --domain reddit")


def check_url(name: str, url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{name} must start with http:// or https://")
    if parts.username or parts.password or parts.query:  # URLs are written to the run folder
        raise ValueError(f"{name} must hold no key or query: put the key in OPENAI_API_KEY")
