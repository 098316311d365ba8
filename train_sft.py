"""The supervised warm start: a teacher explains each real reply, and the policy learns both.

    python train_sft.py --domain reddit

The loss covers the thought, the marker, the reply and the stop token. Earlier stages that are
missing run first.
"""

import math
import time

lazy import torch

from config import Config
from files import Row, read_rows, seed_of, write_rows
from reward import shares_run, words
from run import Run, command
lazy import cpu
lazy import lora
lazy import parallel
lazy from chat import Chat
lazy from data import prepare_data
lazy from llm import check_reachable, connect, write_checked
lazy from llm_base import Question, user
lazy from model import Transformer
lazy from persona import prepare_personas
lazy from prompt import describe, fit, line, target_ids
lazy from shared_prompt import Ids, pack_prompts, prefill, score
lazy from training import Checkpoints, apply_gradients, batch_at, make_optimizer, sft_finished

LEAKED_RUN = 5  # words in a row that give the reply away

TEACHER_PROMPT = """\
{situation}

# What I wrote next
{reply}

As me, say in at most {words} words what led me to write that. Do not repeat its words."""


def leaks(trace: str, reply: str) -> bool:
    """A reply of three or four words leaks if the trace holds all of it."""
    return shares_run(trace, reply, min(LEAKED_RUN, max(len(words(reply)), 3)))


def write_traces(run: Run, rows: list[Row], chat: Chat) -> list[str | None]:
    """A thought for each row. The teacher sees what the policy sees, and the real reply."""
    cfg, questions = run.cfg, []
    for row in rows:
        situation = describe(row, fit(row, cfg, chat, cfg.prompt_tokens)[1])
        reply = line("Me", row["reply"])
        text = TEACHER_PROMPT.format(situation=situation, reply=reply, words=cfg.trace_words)
        questions.append(Question(user(text), start="I want to"))
    parallel.say(f"Writing reasoning traces for {len(rows)} rows")
    teacher = connect(run, "teacher")
    return write_checked(
        teacher, questions, cfg.trace_words, lambda at, text: not leaks(text, rows[at]["reply"])
    )


def prepare_examples(run: Run) -> list[tuple[Ids, Ids]]:
    """Each SFT row as (prompt, target) ids."""
    cfg, rows, chat = run.cfg, run.rows("sft"), Chat(run.folder(run.cfg.model))
    path = run.out / "sft" / "traces.jsonl"
    if cfg.reasoning and not run.has("sft"):
        traces = zip(rows, write_traces(run, rows, chat), strict=True)
        write_rows(
            path, ({"user_id": r["user_id"], "trace": t, "reply": r["reply"]} for r, t in traces)
        )
    thoughts = [row["trace"] for row in read_rows(path)] if cfg.reasoning else [None] * len(rows)
    examples, untraced, too_long, shortened = [], 0, 0, 0
    for row, thought in zip(rows, thoughts, strict=True):
        target = target_ids(thought, row["reply"], chat)
        if cfg.reasoning and thought is None:
            untraced += 1
        elif len(target) > cfg.new_tokens:
            too_long += 1
        else:
            prompt, fitted = fit(
                row, cfg, chat, min(cfg.prompt_tokens, cfg.sft_tokens - len(target))
            )
            shortened += fitted != cfg
            examples.append((prompt, target))
    parallel.say(
        f"SFT on {len(examples)} rows ({shortened} shortened to fit). Dropped {untraced} whose "
        f"trace failed or kept leaking, and {too_long} over {cfg.new_tokens} new tokens"
    )
    if not examples:
        raise ValueError("no SFT row is left: try another --teacher, or raise --new-tokens")
    run.record("sft")
    return examples


def learning_rate(step: int, steps: int, cfg: Config) -> float:
    warmup = math.ceil(cfg.sft_warmup * steps)
    if step < warmup:
        return cfg.sft_lr * (step + 1) / warmup
    return cfg.sft_lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def sft_step(
    model: Transformer, optimizer: torch.optim.AdamW, examples: list[tuple[Ids, Ids]], cfg: Config
) -> Row:
    prompts, targets = [prompt for prompt, _ in examples], [[target] for _, target in examples]
    model, total, tokens = cpu.speed_up(model), 0.0, 0
    for part in pack_prompts(prompts, cfg.batch_tokens, [len(target) for _, target in examples]):
        logprobs = score(model, prefill(model, prompts[part]), targets[part]).logprobs
        loss = -logprobs.sum()
        loss.backward()
        total, tokens = total + loss.item(), tokens + len(logprobs)
    return apply_gradients(optimizer, {"loss": total, "tokens": tokens}, cfg.max_grad_norm)


def train(run: Run) -> None:
    cfg, seed = run.cfg, seed_of(run.cfg.seed, "sft")
    examples = parallel.on_main(lambda: prepare_examples(run))
    model = run.load(cfg.model).train()
    lora.add(model, cfg.sft_rank, cfg.sft_alpha, cfg.sft_dropout, seed)
    optimizer = make_optimizer(model, cfg.sft_lr, cfg)
    checkpoints = Checkpoints(run, "sft", model, optimizer)
    steps = max(1, math.ceil(cfg.sft_epochs * len(examples) / min(cfg.sft_batch, len(examples))))
    for step in checkpoints.steps_left(steps):
        started = time.perf_counter()
        torch.manual_seed(seed_of(cfg.seed, "dropout", step, parallel.rank()))
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps, cfg)
        batch = batch_at(step, cfg.sft_batch, len(examples), seed, cfg.sft_together)
        metrics = sft_step(model, optimizer, [examples[i] for i in parallel.share(batch)], cfg)
        checkpoints.save(metrics | {"seconds": time.perf_counter() - started})
    parallel.wait()


def prepare_inputs(run: Run) -> None:
    """Everything before SFT, having first made sure that its models are there."""
    cfg = run.cfg
    Chat(run.folder(cfg.model))
    if cfg.reasoning and not run.product("sft").exists():
        check_reachable(run, "teacher")
    if cfg.representation != "history" and not run.product("persona").exists():
        check_reachable(run, "inductor")
    prepare_data(run)
    prepare_personas(run)


def prepare_sft(run: Run) -> None:
    parallel.on_main(lambda: prepare_inputs(run))
    if not parallel.on_main(lambda: sft_finished(run)):
        train(run)
    parallel.say(f"The SFT policy is in {run.out / 'sft'}")


if __name__ == "__main__":
    command(__doc__, prepare_sft)
