"""Tiny random checkpoints, written by transformers, and settings that run on them in seconds."""

import json
import random
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from chat import Chat
from files import read_rows
from model import load_model
from prompt import target_ids
from shared_prompt import hidden_states, prefill

ROOT = Path(__file__).parents[1]
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CONTROLS = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>",
    "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
]  # fmt: skip
VOCAB = 640  # wider than the tokenizer, as Qwen's is

SETTINGS = dict(
    sft_rows=12, rl_rows=6, val_rows=4, test_rows=8, rows_per_user=2, max_reply_words=10,
    history_chars=100, context_chars=100, new_tokens=48, persona_words=2, trace_words=2,
    sft_batch=4, sft_epochs=2.0, sft_lr=0.0005,
    sft_rank=8, steps=2, prompts=2, group=4, lr=0.003, rank=4,
    temperature=0.9, judge_warmup=3, dtype="float32", device="cpu",
)  # fmt: skip


def comments():
    return [post["text"] for post in read_rows(ROOT / "sample_data/reddit/utterances.jsonl")]


@cache
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=620,
        special_tokens=CONTROLS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"Thought: I want to\nReply: {text}" for text in comments()]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(["<think>", "</think>"])  # added, but not special: as in Qwen3
    return tokenizer.to_str()


def write_checkpoint(folder, kind="qwen3", template="qwen3", seed=0, shard_size="1GB", **changes):
    import transformers

    shape = dict(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=48, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=16384,
        bos_token_id=0, eos_token_id=2, pad_token_id=2, initializer_range=0.2,
    )  # fmt: skip
    if kind == "qwen3":
        shape["head_dim"] = 16  # not hidden_size / heads
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **shape | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases start as ones and zeros, which hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": (TEMPLATES / f"{template}.jinja").read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def teach_format(folder):
    """A few seconds of full training on short replies, so that most rollouts are well formed."""
    model, chat, rng = load_model(folder, "float32", "cpu"), Chat(folder), random.Random(0)
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 0.01)
    words, ending = (
        ["the", "it", "is", "no", "my", "you"],
        chat.prompt([{"role": "user", "content": "a"}])[-12:],
    )
    text = " ".join(comments())
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 150)
        replies = [" ".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(4)]
        targets = [target_ids("I want to.", reply, chat) for reply in replies]
        prompts = [
            chat.encode(text[(at := rng.randrange(9999)) : at + 300]) + ending for _ in targets
        ]
        hidden = hidden_states(model, prefill(model, prompts), [[ids] for ids in targets])
        F.cross_entropy(model.lm_head(hidden), torch.tensor(sum(targets, []))).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {
        ("" if "lm_head" in name else "model.") + name: x for name, x in model.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def script(name, out, *flags, **settings):
    """A script's command line."""
    return [
        sys.executable,
        str(ROOT / name),
        "--out",
        str(out),
        *as_flags(settings),
        *map(str, flags),
    ]


def run_script(*arguments, stdin="", **settings):
    return subprocess.run(
        script(*arguments, **settings), input=stdin, capture_output=True, text=True
    )


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags
