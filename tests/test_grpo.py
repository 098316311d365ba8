"""GRPO's formulas, and the very step that train_rl.py runs."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive import DEVICES, naive_grpo_loss, random_ids, with_adapter
from tiny import ROOT, VOCAB, write_checkpoint

import lora
import train_rl
from chat import Chat
from config import Config
from grpo import clipped_loss, group_advantages, kl_estimate
from model import load_model
from prompt import target_ids
from sample import Completion, Sampling, sample
from train_rl import grpo_step
from train_sft import learning_rate, sft_step
from training import batch_at, make_optimizer

NAN = math.nan
CFG = Config(kl=0.3, temperature=0.6, max_grad_norm=1e9)
HOW = Sampling(9, set(range(0, VOCAB, 5)), group=4, temperature=0.6)


class Recorder(torch.optim.SGD):
    """An optimiser that only keeps the gradient."""

    def __init__(self, model):
        super().__init__(lora.parameters(model).values())

    def step(self):
        self.gradient = [p.grad.clone() for p in self.param_groups[0]["params"]]


def test_advantages_worked_by_hand():
    rewards = torch.tensor([[1.0, 2.0, 3.0, NAN], [0.0, 0.0, 0.0, 4.0]])
    expected = torch.tensor([[-1, 0, 1, 0], [-0.5, -0.5, -0.5, 1.5]])
    torch.testing.assert_close(group_advantages(rewards), expected)
    assert group_advantages(rewards, normalise=False)[1].tolist() == [-1, -1, -1, 3]


@pytest.mark.parametrize("size", range(3, 9))
@pytest.mark.parametrize("value", [0.2, 4 / 6])
def test_equal_rewards_give_exactly_zero(value, size):
    assert not group_advantages(torch.full((2, size), value)).any()


def test_unscored_samples_move_nobody():
    rewards = torch.tensor([[0.5, NAN, 0.5, 0.5], [NAN, 0.3, NAN, NAN], [NAN] * 4])
    assert group_advantages(rewards).tolist() == [[0.0] * 4] * 3


@given(st.lists(st.just(NAN) | st.floats(-8, 1, width=32), min_size=1, max_size=9))
def test_advantages_are_centred_bounded_and_in_the_rewards_order(values):
    rewards = torch.tensor([values])
    advantages, scored = group_advantages(rewards), ~rewards.isnan()
    assert abs(advantages.sum()) < 1e-4 and advantages.abs().max() <= math.sqrt(len(values))
    assert not advantages[~scored].any()
    assert (advantages[scored][rewards[scored].argsort()].diff() >= 0).all()
    if scored.any():
        torch.testing.assert_close(advantages[scored], group_advantages(rewards[scored][None])[0])


def test_the_clip_and_the_kl_worked_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log()
    loss = clipped_loss(logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2, 0.28)
    assert loss.tolist() == pytest.approx([-1.28, 1.5, -0.5, 0.8])
    assert kl_estimate(logprobs, torch.zeros(4))[2].item() == pytest.approx(1 - math.log(2))


def test_huge_log_ratios_leave_loss_and_gradient_finite():
    logprobs, zeros = torch.tensor([100.0, -100.0], requires_grad=True), torch.zeros(2)
    loss = (kl_estimate(logprobs, zeros) + clipped_loss(logprobs, zeros, -torch.ones(2))).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    "budgets",
    [
        {},
        {"batch_tokens": 1, "kept_tokens": 0},
        {"batch_tokens": 1, "kept_tokens": 40, "cache_tokens": 1},
        {"kept_tokens": 90},
    ],
)
@pytest.mark.parametrize("twin", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_the_step_has_the_naive_loss_and_gradient_however_it_is_batched(
    tiny, monkeypatch, budgets, twin, device
):
    if not twin:  # as on a GPU, or with a large model
        monkeypatch.setattr(train_rl.cpu, "has_twin", lambda _: False)
    policy, seen = with_adapter(tiny, device=device), []
    prompts = [random_ids(n) for n in (30, 5, 60)]
    rewards = torch.tensor([[0.1, 0.9, NAN, 0.3], [NAN] * 4, [0.0, 0.5, 0.2, 0.2]])
    recorder, cfg = Recorder(policy), replace(CFG, **budgets)
    metrics = grpo_step(
        policy, recorder, prompts, [1, 2, 3], lambda g: seen.extend(g) or rewards, HOW, cfg
    )
    assert len({len(c.ids) for group in seen for c in group}) > 2
    policy.lean = False  # or the naive loss would share the step's shortcut
    loss = naive_grpo_loss(
        policy, load_model(tiny, "float32", device), prompts, seen, rewards, 0.3, 0.6
    )
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = torch.autograd.grad(loss, list(lora.parameters(policy).values()))
    torch.testing.assert_close(recorder.gradient, list(expected), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kept_tokens", "expected"), [(90, [False] * 3), (89, [True] * 3), (30, [True] * 2), (0, [])]
)
def test_the_graphs_kept_for_the_update_fit_their_budget(tiny, monkeypatch, kept_tokens, expected):
    kept, prefill = [], train_rl.prefill

    def spy(model, prompts):
        kept.append(model.lean)
        return prefill(model, prompts)

    def reward(groups):
        assert kept == expected  # the passes made before sampling
        return torch.rand(3, 4)

    monkeypatch.setattr(train_rl, "prefill", spy)
    policy, prompts = with_adapter(tiny), [random_ids(30) for _ in range(3)]
    cfg = replace(CFG, batch_tokens=1, kept_tokens=kept_tokens)
    grpo_step(policy, Recorder(policy), prompts, [1, 2, 3], reward, HOW, cfg)
    assert len(kept) == 6  # three for the reference: no kept pass was made again


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_first_kl_is_zero_in_bf16_too(tmp_path, kind, device):
    policy = with_adapter(write_checkpoint(tmp_path, kind), torch.bfloat16, device, size=0)
    prompts, rewards = [random_ids(150), random_ids(40)], torch.rand(2, 4)
    metrics = grpo_step(policy, Recorder(policy), prompts, [1, 2], lambda _: rewards, HOW, CFG)
    assert metrics["kl"] < 1e-7 < metrics["grad_norm"]


def test_a_batch_with_nothing_scored_changes_nothing(tiny):
    policy = with_adapter(tiny)
    before = [p.clone() for p in policy.parameters()]
    optimizer = make_optimizer(policy, 0.1, CFG)
    metrics = grpo_step(
        policy, optimizer, [[1, 2]], [0], lambda _: torch.full((1, 4), NAN), HOW, CFG
    )
    assert all(map(math.isfinite, metrics.values()))
    assert all(map(torch.equal, before, policy.parameters(), strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_tiny_model_learns_a_toy_reward_and_its_reference_stays_put(tiny, device):
    policy = with_adapter(tiny, device=device, size=0.1)
    ids = torch.tensor([random_ids(9)], device=device)
    sft = policy(ids).detach()
    lora.merge(policy)
    lora.add(policy, 8, 16, dropout=0.5)  # which must not act in RL
    optimizer, cfg, shares = make_optimizer(policy, 0.02, CFG), replace(CFG, kl=0.01), []

    def low_ids(groups):
        rewards = (torch.tensor([[c.ids for c in group] for group in groups]) < VOCAB // 4).float()
        shares.append(rewards.mean().item())
        return rewards.mean(dim=-1)

    how = Sampling(4, group=8, temperature=0.6)
    steps = [
        grpo_step(policy, optimizer, [[5, 6], [7, 8]], [s, -s - 1], low_ids, how, cfg)
        for s in range(40)
    ]
    assert steps[0]["kl"] < 1e-9 and steps[-1]["kl"] > 0.1
    assert shares[0] < 0.5 and sum(shares[-5:]) / 5 > 0.85
    assert torch.equal(policy(ids), policy(ids))
    torch.testing.assert_close(lora.without(policy)(ids), sft, atol=1e-4, rtol=0)


def test_the_gradient_matches_trl_on_the_same_rollouts(tiny, tmp_path, monkeypatch):
    import datasets
    import peft
    import transformers
    import trl

    policy, chat, texts = with_adapter(tiny), Chat(tiny), ["the cat sat on the mat", "no way"]
    rollouts, theirs = {}, {}

    def reward(prompts, completion_ids, **_):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            rollouts.setdefault(prompt, []).append(Completion(list(ids), True))
        return [float(sum(ids) % 97) for ids in completion_ids]  # so wide that epsilons vanish

    def our_name(name):
        name = name.removeprefix("base_model.model.model.").removesuffix(".default.weight")
        return name.replace("lora_", "")

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.update(
                {
                    our_name(n): p.grad.clone()
                    for n, p in model.named_parameters()
                    if p.requires_grad
                }
            )

    settings = trl.GRPOConfig(
        output_dir=tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2,
        num_generations=4, max_completion_length=8, max_steps=1, beta=0.3, temperature=0.6,
        loss_type="dapo", use_bias_correction_kl=False, max_grad_norm=0, bf16=False, use_cpu=True,
        save_strategy="no", report_to="none", model_init_kwargs={"dtype": "float32"},
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        str(tiny),
        reward_funcs=reward,
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
        peft_config=peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"),
        callbacks=[Keep()],
    )
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(lora.parameters(policy)[our_name(name)])
    trainer.train()

    groups, recorder = [rollouts[text] for text in texts], Recorder(policy)
    rewards = torch.tensor([[float(sum(c.ids) % 97) for c in group] for group in groups])
    monkeypatch.setattr(train_rl, "sample", lambda *_: groups)
    grpo_step(policy, recorder, list(map(chat.encode, texts)), [0, 0], lambda _: rewards, HOW, CFG)
    ours = dict(zip(lora.parameters(policy), recorder.gradient, strict=True))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_two_processes_give_the_update_of_one(tiny, tmp_path):
    worker, launch = (
        ROOT / "tests" / "one_update.py",
        [sys.executable, "-m", "torch.distributed.run"],
    )
    local = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([sys.executable, worker, tiny, tmp_path / "one"], check=True)
    subprocess.run([*launch, *local, worker, tiny, tmp_path / "two"], check=True)
    one, first, second = (torch.load(tmp_path / name) for name in ("one0", "two0", "two1"))
    assert torch.equal(first, second) and one.abs().max() > 0.01
    torch.testing.assert_close(first, one, atol=1e-5, rtol=1e-3)


def test_sft_teaches_the_model_to_stop_though_pad_is_the_end_token(tiny):
    model, chat = load_model(tiny, "float32", "cpu"), Chat(tiny)
    lora.add(model, 16, 32)
    optimizer, example = (
        make_optimizer(model, 0.02, CFG),
        ([5, 6, 7], target_ids(None, "no way", chat)),
    )
    for _ in range(60):
        sft_step(model, optimizer, [example], CFG)
    ((written,),) = sample(
        model, [example[0]], [0], Sampling(20, chat.stop_ids, temperature=0), 99, 99
    )
    assert written.stopped and chat.decode(written.ids) == "no way"


def test_the_sft_schedule_warms_up_then_follows_a_cosine():
    cfg = Config(sft_lr=1.0, sft_warmup=0.2)
    assert [learning_rate(step, 10, cfg) for step in (0, 1, 2, 6)] == pytest.approx(
        [0.5, 1, 1, 0.5]
    )


def test_each_epoch_visits_every_row_once_in_a_new_order():
    batches = [batch_at(step, 4, 12, seed=0) for step in range(6)]
    assert sorted(sum(batches[:3], [])) == sorted(sum(batches[3:], [])) == list(range(12))
    assert batches[:3] != batches[3:]
