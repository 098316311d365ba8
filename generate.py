"""One reply from each system for each held-out row, made once and kept."""

import json
from dataclasses import replace

from cache import Cache
from chat import Chat
from files import Row, digest, digest_files, seed_of
from llm import connect
from llm_base import Question, Style
from parallel import say
from prompt import Output, fit, parse, policy_messages, policy_prompt, read
from run import Run
from sample import Sampling, sample
from training import load_policy


def temperature_of(run: Run, system: str) -> float:
    return (system == "sft" and run.cfg.sft_temperature) or run.cfg.eval_temperature


def from_policy(run: Run, system: str, rows: list[Row]) -> list[Output]:
    """A trained policy, or `base`: the untrained model, which is asked for no reasoning."""
    cfg = replace(run.cfg, reasoning=False) if system == "base" else run.cfg
    chat, cache = Chat(run.folder(cfg.model)), Cache(run.out)
    prompts = [policy_prompt(row, cfg, chat) for row in rows]
    seeds = [seed_of(cfg.seed, cfg.split, index) for index in range(len(rows))]
    temperature = temperature_of(run, system)
    weights = digest_files(run.product(stage) for stage in ("sft", system) if system != "base")
    key = digest(run.revisions[cfg.model], weights, prompts, seeds, temperature, cfg.new_tokens)
    if known := cache.get([key]):
        return [Output(*output) for output in json.loads(known[key])]
    say(f"Sampling {len(rows)} held-out replies from {system}")
    model = run.load(cfg.model) if system == "base" else load_policy(run, system)
    how = Sampling(cfg.new_tokens, chat.stop_ids, temperature=temperature)
    groups = sample(model, prompts, seeds, how, cfg.batch_tokens, cfg.cache_tokens)
    outputs = [read(completion, cfg, chat) for (completion,) in groups]
    cache.put({key: json.dumps(outputs)})
    return outputs


def from_prompted(run: Run, name: str, rows: list[Row]) -> list[Output]:
    """Any other model, given the policy's prompt and nothing else."""
    cfg, chat = replace(run.cfg, reasoning=False), Chat(run.folder(run.cfg.model))
    shown = (policy_messages(row, fit(row, cfg, chat, cfg.prompt_tokens)[1]) for row in rows)
    style = Style(cfg.new_tokens, cfg.eval_temperature)
    answers = connect(run, "prompted", name).ask([Question(messages) for messages in shown], style)
    return [parse(answer or "", stopped=True, reasoning=False) for answer in answers]


def generate(run: Run, rows: list[Row]) -> dict[str, list[Output]]:
    cfg, trained = run.cfg, run.policies()
    if unknown := set(cfg.systems) - set(trained):
        raise ValueError(f"--systems {' '.join(unknown)}: {run.out} has only {', '.join(trained)}")
    local = [name for name in trained if name in cfg.systems or not cfg.systems]
    local += ["base"] if "base" in cfg.prompted else []
    outputs = {name: from_policy(run, name, rows) for name in local}
    others = (name for name in cfg.prompted if name != "base")
    return outputs | {f"prompted {name}": from_prompted(run, name, rows) for name in others}
