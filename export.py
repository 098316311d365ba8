"""Export a policy for transformers, vLLM or PEFT, with SFT and RL both included.

    python export.py --domain reddit

Writes merged/ (a whole checkpoint) and adapter/ (one LoRA for the base model), each with the
prompt format that the policy was trained on.
"""

import shutil
from pathlib import Path

lazy import torch
lazy from safetensors import SafetensorError
lazy from safetensors.torch import save_file
lazy from torch import Tensor

from files import Row, read_json, write_json
from run import Run, make_parser, plainly, settings_for
lazy import lora
lazy from generate import temperature_of
lazy from model import Transformer
lazy from persona import FIELDS
lazy from prompt import policy_messages
lazy from training import add_trained_adapter, check_policy

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "generation_config.json",
)  # fmt: skip


def prompt_format(run: Run, name: str) -> Row:
    """The prompt for a made-up row, which shows every part of the format."""
    cfg, other = run.cfg, "op" if run.cfg.domain == "reddit" else "assistant"
    row = {
        "persona": {field: f"<{field}>" for field in FIELDS},
        "history": [
            [{"speaker": other, "text": "<a message>"}, {"speaker": "me", "text": "<their reply>"}]
        ],
        "context": [{"speaker": other, "text": "<the message to answer>"}],
    }
    return {
        "messages": policy_messages(row, cfg),
        "chat_template_kwargs": {"enable_thinking": False},
        "output": "Thought: <one line>\nReply: <the reply>" if cfg.reasoning else "<the reply>",
        "history_chars": cfg.history_chars,
        "context_chars": cfg.context_chars,
        "max_tokens": cfg.new_tokens,
        "temperature": temperature_of(run, name),
    }


def merge_stages(model: Transformer, run: Run, stages: list[str]) -> dict[str, Tensor]:
    """Merge each stage's adapter in, and return one PEFT adapter that does the same.

    Side by side, two adapters are one of their summed rank: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
    """
    parts: dict[str, list[Tensor]] = {}
    for stage in stages:
        add_trained_adapter(model, run, stage)
        for name, adapter in lora.adapters(model).items():
            key = f"base_model.model.model.{name}"
            parts.setdefault(f"{key}.lora_A.weight", []).append(adapter.A.data)
            parts.setdefault(f"{key}.lora_B.weight", []).append(adapter.B.data * adapter.scale)
        lora.merge(model)
    return {key: torch.cat(found, dim=int("lora_B" in key)) for key, found in parts.items()}


def write_export(run: Run, name: str, target: Path) -> None:
    source, model = run.folder(run.cfg.model), run.load(run.cfg.model)
    adapter = merge_stages(model, run, list(dict.fromkeys(["sft", name])))
    weights = {f"model.{key}": value for key, value in model.state_dict().items()}
    head = weights.pop("model.lm_head.weight")
    if not model.shape.tied:
        weights["lm_head.weight"] = head
    for folder in (target / "merged", target / "adapter"):
        write_json(folder / "prompt_format.json", prompt_format(run, name))
        for file in TOKENIZER_FILES:
            if (source / file).exists():
                shutil.copyfile(source / file, folder / file)
    config = read_json(source / "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    write_json(target / "merged" / "config.json", config)
    save_file(weights, target / "merged" / "model.safetensors", {"format": "pt"})
    rank = len(next(iter(adapter.values())))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run.cfg.model,
        "r": rank,
        "lora_alpha": rank,  # the scales are already in B
        "target_modules": sorted({key.split(".")[-3] for key in adapter}),
    }
    write_json(target / "adapter" / "adapter_config.json", settings)
    save_file(adapter, target / "adapter" / "adapter_model.safetensors", {"format": "pt"})


def export(folder: str | Path, name: str = "turing", target: Path | None = None) -> Path:
    # In fp32, because merging into bf16 would round much of an RL update away.
    flags = {"out": str(folder), "dtype": "float32", "device": "cpu"}
    run = Run(settings_for(flags | ({} if name == "sft" else {"name": name})))
    check_policy(run, name)
    target = target or run.out / "export" / name
    if target.exists():
        raise ValueError(f"{target} exists: remove it, or choose another folder with --to")
    partial = target.with_name(target.name + ".partial")
    try:
        write_export(run, name, partial)
        partial.rename(target)
    except SafetensorError as error:
        raise OSError(f"could not write {target}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return target


def main() -> None:
    parser = make_parser(__doc__, ["domain", "out"])
    parser.add_argument("--name", "--reward", default="turing", help="the policy, or sft [turing]")
    parser.add_argument("--to", type=Path, help="a new folder (default: <out>/export/<name>)")
    flags = vars(parser.parse_args())
    folder = flags.get("out", f"runs/{flags.get('domain', 'reddit')}")
    target = export(folder, flags["name"], flags["to"])
    print(f"Exported to {target / 'merged'} and {target / 'adapter'}")


if __name__ == "__main__":
    plainly(main)
