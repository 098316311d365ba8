"""Time the GRPO step that train_rl.py runs, beside TRL's GRPOTrainer on the same work.

    python experiments/bench.py --prompts 4 --group 4 --prompt-tokens 768 --new-tokens 64

Each contender runs in a process of its own, so that its peak memory is its own, and only one runs
at a time. The first step warms up and is not counted. The last line printed is JSON.
"""

import argparse
import json
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, chain, pairwise, zip_longest
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Imports are lazy where they would add to the other contender's memory.
lazy import datasets
lazy import peft
lazy import transformers
lazy import trl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from chat import Chat
from config import Config, make_config
from files import read_rows
from model import Shape, Transformer, checkpoint_folder, load_model, native_dtype, read_shape
from run import keep_freed_memory
lazy import lora
lazy from prompt import policy_messages
lazy from sample import Sampling
lazy from train_rl import grpo_step
lazy from training import make_optimizer

KL, LR = 0.1, 1e-5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONTENDERS = ("ours", "trl-stock", "trl-micro1", "trl-micro4")
PAUSED = "-- waiting for my turn --\n"


def free_reward(ids: list[int]) -> float:
    return sum(ids) % 97 / 97


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Laps:
    """A worker's stopwatch. After each step it waits, unclocked, until it is told to go on."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.start = clock()

    def mark(self) -> None:
        self.seconds.append(clock() - self.start)
        print(PAUSED, end="", flush=True)
        sys.stdin.readline()
        self.start = clock()


def shape_of(args: argparse.Namespace) -> Shape:
    if args.random:
        return Shape.from_config(json.loads(args.random.read_bytes()))
    return read_shape(checkpoint_folder(args.model))


def random_model(args: argparse.Namespace) -> Transformer:
    with torch.device("meta"):
        model = Transformer(shape_of(args)).to(getattr(torch, args.dtype))
    model.to_empty(device=DEVICE).requires_grad_(False).eval()
    for weight in model.parameters():
        weight.normal_(mean=float(weight.dim() == 1), std=0.02)  # norms lie around 1
    if model.shape.tied:
        model.lm_head.weight = model.embed_tokens.weight
    return model


def make_prompts(args: argparse.Namespace, chat: Chat) -> list[str]:
    """Fresh prompts for every step: real rows, or random words that are one token each."""
    count, rng = args.prompts * (args.steps + 1), random.Random(0)
    if args.rows:
        cfg = Config(history_chars=2000, context_chars=2000)
        rows = rng.sample(read_rows(args.rows), count)
        return [chat.render(policy_messages(row, cfg)) for row in rows]
    texts = (chat.decode([token]) for token in range(chat.tokenizer.get_vocab_size()))
    words = [t for t in texts if t[:1] == " " and t[1:].isalpha() and len(chat.encode(t)) == 1]
    return ["".join(rng.choices(words, k=args.prompt_tokens)) for _ in range(count)]


def time_ours(args: argparse.Namespace, cfg: Config, prompts: list[list[int]], laps: Laps) -> None:
    policy = random_model(args) if args.random else load_model(args.model, args.dtype, DEVICE)
    policy.recompute = cfg.recompute
    lora.add(policy, cfg.rank, cfg.alpha)
    optimizer = make_optimizer(policy, LR, cfg)
    how = Sampling(args.new_tokens, group=args.group)

    def reward(groups: Any) -> torch.Tensor:
        return torch.tensor([[free_reward(c.ids) for c in group] for group in groups])

    for batch in batched(range(len(prompts)), args.prompts, strict=True):
        grpo_step(policy, optimizer, [prompts[i] for i in batch], list(batch), reward, how, cfg)
        laps.mark()


def time_trl(args: argparse.Namespace, cfg: Config, prompts: list[str], laps: Laps) -> None:
    rollouts = args.prompts * args.group
    tuning: dict[str, Any] = {}
    micro_batch = min(8, rollouts)  # TRL's default
    if args.worker != "trl-stock":
        micro_batch = int(args.worker.removeprefix("trl-micro"))
        tuning = {"activation_checkpointing": cfg.recompute, "pad_to_multiple_of": None} | args.trl
        # Otherwise, on a CPU, TRL projects every prompt position onto the vocabulary.
        vars(trl.trainer.utils)["_use_triton"] = lambda device: True
    model, tokenizer = args.model, transformers.AutoTokenizer.from_pretrained(args.model)
    if args.random:
        config = transformers.AutoConfig.from_pretrained(args.random)
        with DEVICE:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype)

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            laps.mark()

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            output_dir=folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            num_generations=args.group,
            max_completion_length=args.new_tokens,
            generation_kwargs={"min_new_tokens": args.new_tokens},
            max_steps=args.steps + 1,
            beta=KL,
            learning_rate=LR,
            shuffle_dataset=False,
            model_init_kwargs=None if args.random else {"dtype": args.dtype},
            bf16=args.dtype == "bfloat16",
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
            **tuning,
        )
        trainer = trl.GRPOTrainer(
            model,
            processing_class=tokenizer,
            reward_funcs=lambda completion_ids, **_: list(map(free_reward, completion_ids)),
            args=settings,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            peft_config=peft.LoraConfig(
                r=cfg.rank, lora_alpha=cfg.alpha, target_modules="all-linear"
            ),
            callbacks=[Timer()],
        )
        if args.worker != "trl-stock" and DEVICE.type == "cuda":
            # cuDNN's attention makes a plan for each length, so for each token that is decoded.
            others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            trainer.model.generate = sdpa_kernel(others)(trainer.model.generate)
        trainer.train()


def work(args: argparse.Namespace) -> dict[str, Any]:
    if args.worker != "trl-stock":  # our commands do this, so tuned TRL gets it too
        keep_freed_memory()
    chat = Chat(checkpoint_folder(args.model))
    texts = make_prompts(args, chat)
    ids = [chat.encode_rendered(text) for text in texts]
    cfg, laps = make_config(preset=args.preset, kl=KL), Laps()
    cfg = replace(cfg, recompute=cfg.recompute or args.recompute)
    if args.worker == "ours":
        time_ours(args, cfg, ids, laps)
    else:
        time_trl(args, cfg, texts, laps)
    steps = [round(seconds, 3) for seconds in laps.seconds[1:]]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    if DEVICE.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    return {
        "seconds": round(statistics.median(steps), 3),
        "steps": steps,
        "peak_gb": round(peak / 1e9, 2),
        "prompt_tokens": round(statistics.mean(map(len, ids[args.prompts :]))),
    }


def product_rate(dtype: str) -> float:
    """The best rate of a large matrix product here, in operations a second."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=DEVICE).to(getattr(torch, dtype))
    ticks = [clock()]
    for _ in range(8):
        torch.mm(matrix, matrix)
        ticks.append(clock())
    return 2 * size**3 / min(end - start for start, end in pairwise(ticks))


def needed_operations(args: argparse.Namespace, prompt_tokens: int) -> float:
    """Weight products only. A prompt needs three passes (policy, reference, backward), and a new
    token four (those and sampling). Attention and the adapters are not counted."""
    shape = shape_of(args)
    widths = 2 * (shape.heads + shape.kv_heads) * shape.head_size + 3 * shape.mlp_channels
    body, head = 2 * shape.layers * shape.channels * widths, 2 * shape.channels * shape.vocab
    new_tokens = args.group * args.new_tokens
    return args.prompts * (3 * prompt_tokens * body + 4 * new_tokens * (body + head))


def take_steps(name: str, results: dict[str, Any]) -> Iterator[None]:
    """Run a contender, one step for each item that is asked for. At its end, add its result."""
    command, said = [sys.executable, __file__, *sys.argv[1:], "--worker", name], ""
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as worker:
        assert worker.stdin and worker.stdout
        for line in worker.stdout:
            if line.endswith(PAUSED):
                yield
                print(file=worker.stdin, flush=True)
            elif line.startswith('{"seconds"'):
                results[name] = json.loads(line)
            else:
                said += line
    if result := results.get(name):
        print(f"{name:<12}{result['seconds']:8.2f} s a step {result['peak_gb']:6.2f} GB")
    else:  # most often out of memory, which is a result too
        print(f"{name:<12} failed with status {worker.returncode}: {said[-1000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default=str(native_dtype(DEVICE)).removeprefix("torch."))
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=768)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the warm-up")
    parser.add_argument("--rows", type=Path, help="take prompts from a run's data/rl.jsonl")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing")
    parser.add_argument("--preset", default="quick", help="take its LoRA and memory settings")
    parser.add_argument("--random", type=Path, help="a config.json to fill with random weights")
    parser.add_argument("--only", nargs="+", default=CONTENDERS, help="ours, trl-stock, trl-microN")
    parser.add_argument("--trl", type=json.loads, default={}, help="more GRPOConfig, as JSON")
    parser.add_argument("--in-turns", action="store_true", help="alternate steps, against drift")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print("\n" + json.dumps(work(args)))
        return

    results: dict[str, Any] = {}
    contenders = [take_steps(name, results) for name in args.only]
    list(zip_longest(*contenders) if args.in_turns else chain(*contenders))
    summary: dict[str, Any] = {"dtype": args.dtype, "device": DEVICE.type, "results": results}
    if ours := results.get("ours"):
        rate = product_rate(args.dtype)
        share = needed_operations(args, ours["prompt_tokens"]) / ours["seconds"] / rate
        summary |= {"seconds": ours["seconds"], "gflops": round(rate / 1e9)}
        summary |= {"share_of_product_rate": round(share, 2)}
        if rivals := [result for name, result in results.items() if name != "ours"]:
            best = min(rivals, key=lambda result: result["seconds"])
            summary["times_as_fast_as_best_trl"] = round(best["seconds"] / ours["seconds"], 2)
            summary["share_of_its_memory"] = round(ours["peak_gb"] / best["peak_gb"], 2)
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
