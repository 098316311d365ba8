"""Time our sampler beside transformers' `generate`, and our SFT beside TRL's SFTTrainer.

    python experiments/bench_stages.py --rows runs/reddit/data/sft.jsonl

Both sides get the same real prompts, dtype and token counts. The last line printed is JSON.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import DEVICE, clock

import lora
from chat import Chat
from config import Config
from files import read_rows
from model import checkpoint_folder, load_model, native_dtype
from prompt import policy_prompt, target_ids
from run import keep_freed_memory
from sample import Sampling, sample
from shared_prompt import Ids
from train_sft import sft_step
from training import batch_at, make_optimizer

CFG, DTYPE = Config(representation="history", reasoning=False), native_dtype(DEVICE)
SFT_BATCH, SFT_STEPS = 8, 4


def seconds(work: Callable[[], Any]) -> float:
    start = clock()
    work()
    return round(clock() - start, 2)


def median_step(ticks: list[float]) -> float:
    return round(statistics.median(end - start for start, end in pairwise(ticks)), 2)


def time_sampling(prompts: list[Ids], group: int, tokens: int) -> dict[str, float]:
    ours = load_model(CFG.model, DTYPE, DEVICE)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CFG.model, dtype=DTYPE).to(DEVICE)
    padder = transformers.AutoTokenizer.from_pretrained(CFG.model, padding_side="left")
    inputs = padder.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
    how, seeds = Sampling(tokens, group=group), range(len(prompts))
    options = dict(do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens)
    contenders = {
        "ours": lambda: sample(ours, prompts, seeds, how, CFG.batch_tokens, CFG.cache_tokens),
        "generate": lambda: theirs.generate(**inputs, **options, num_return_sequences=group),
    }
    # They take turns, so that both meet the same load. The first turn warms up.
    turns = [{name: seconds(work) for name, work in contenders.items()} for _ in range(4)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in contenders}


def time_our_sft(examples: list[tuple[Ids, Ids]]) -> float:
    model = load_model(CFG.model, DTYPE, DEVICE).train()
    lora.add(model, CFG.rank, CFG.alpha)
    optimizer, ticks = make_optimizer(model, 1e-4, CFG), []
    for start in range(0, len(examples), SFT_BATCH):
        sft_step(model, optimizer, examples[start : start + SFT_BATCH], CFG)
        ticks.append(clock())
    return median_step(ticks)


def time_trl_sft(examples: list[tuple[Ids, Ids]], micro_batch: int) -> float:
    ticks = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ticks.append(clock())

    rows = [
        {"input_ids": p + t, "completion_mask": [0] * len(p) + [1] * len(t)} for p, t in examples
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            output_dir=folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=SFT_BATCH // micro_batch,
            max_steps=SFT_STEPS,
            train_sampling_strategy="sequential",
            completion_only_loss=True,
            activation_checkpointing=False,
            model_init_kwargs={"dtype": DTYPE},
            bf16=torch.bfloat16 == DTYPE,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trl.SFTTrainer(
            CFG.model,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(
                r=CFG.rank, lora_alpha=CFG.alpha, target_modules="all-linear"
            ),
            callbacks=[Timer()],
        ).train()
    return median_step(ticks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=Path, required=True, help="a run's data/sft.jsonl")
    keep_freed_memory()
    rows, chat = read_rows(parser.parse_args().rows), Chat(checkpoint_folder(CFG.model))
    pairs = [(policy_prompt(row, CFG, chat), target_ids(None, row["reply"], chat)) for row in rows]
    examples = [
        pairs[i] for step in range(SFT_STEPS) for i in batch_at(step, SFT_BATCH, len(pairs), 0)
    ]
    results = {
        "sample 4 x 8": time_sampling([prompt for prompt, _ in examples[:4]], 8, 32),
        "sample 32 x 1": time_sampling([prompt for prompt, _ in pairs[:32]], 1, 32),
        "sft": {"ours": time_our_sft(examples)}
        | {f"trl-micro{size}": time_trl_sft(examples, size) for size in (1, 4)},
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
