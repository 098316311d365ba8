"""The shared-prompt primitive and the sampler, against one full row for each continuation."""

import pytest
import torch
import torch.nn.functional as F
from naive import DEVICES, naive_logprobs, needs_cuda, random_ids, with_adapter
from tiny import VOCAB
from torch.utils._python_dispatch import TorchDispatchMode

import cpu
import lora
import sample as sampler
from attention import causal_attention, fused
from sample import Sampling, pick, sample
from shared_prompt import pack_prompts, prefill, score


def ragged():
    """Prompts of unequal length: some share a start, two are equal, one begins another."""
    start = random_ids(150)
    prompts = [start + random_ids(140), start + random_ids(3), start, start, random_ids(2)]
    return prompts, [[random_ids(n) for n in (1, 7, 135, 60, 68, 2)] for _ in prompts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recompute", [False, True])
def test_logprobs_and_gradients_equal_the_naive_ones(tiny, device, recompute):
    model, (prompts, groups) = with_adapter(tiny, device=device), ragged()
    expected = torch.cat(
        [naive_logprobs(model, p, c, 0.6) for p, g in zip(prompts, groups, strict=True) for c in g]
    )
    model.recompute = recompute
    found = score(model, prefill(model, prompts), groups, 0.6).logprobs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights, parameters = (
        torch.randn_like(found) / len(found),
        list(lora.parameters(model).values()),
    )
    gradients = [torch.autograd.grad(x @ weights, parameters) for x in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_a_row_scores_the_same_alone_and_in_a_ragged_batch(tiny, device, dtype, tolerance):
    model, (prompts, groups) = with_adapter(tiny, dtype, device), ragged()
    together = score(model, prefill(model, prompts), groups).logprobs
    alone = [
        score(model, prefill(model, [p]), [[c]]).logprobs
        for p, g in zip(prompts, groups, strict=True)
        for c in g
    ]
    torch.testing.assert_close(together, torch.cat(alone), atol=tolerance, rtol=0)
    together.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in lora.parameters(model).values())


def in_pieces(q, k, v):
    return causal_attention(q, list(zip(k.split(170), v.split(170), strict=True)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attend", [in_pieces, fused])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(("new", "keys"), [(1, 1), (1, 300), (300, 300), (130, 1100)])
def test_each_attention_path_equals_a_dense_mask(device, attend, dtype, tolerance, new, keys):
    qkv = [torch.randn(n, h, 8, requires_grad=True) for n, h in ((new, 6), (keys, 2), (keys, 2))]
    mask = torch.ones(new, keys, dtype=torch.bool).tril(keys - new)
    heads_first = (x.transpose(0, 1) for x in qkv)
    expected = F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)
    found = attend(*(x.to(device, dtype) for x in qkv)).float().cpu()
    grad = torch.randn_like(found)
    ours, right = ([x, *torch.autograd.grad(x, qkv, grad)] for x in (found, expected))
    for a, b in zip(ours, right, strict=True):
        assert (a - b).norm() <= tolerance * (b.norm() + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_adapter_scores_as_its_reference_does(tiny, dtype):
    model, (prompts, groups) = with_adapter(tiny, dtype, size=0), ragged()
    fast = cpu.speed_up(model), cpu.with_fast_norms(lora.without(model))
    for policy, base in ((model, lora.without(model)), fast):
        with torch.no_grad():
            reference = score(base, prefill(base, prompts), groups).logprobs
        found = score(policy, prefill(policy, prompts), groups).logprobs
        torch.testing.assert_close(found, reference, atol=1e-4, rtol=0)


def test_a_larger_group_stores_no_more_copies_of_its_prompts_keys(tiny):
    model, stored = with_adapter(tiny), set()
    prefixes = prefill(model, [random_ids(500)])

    def keep(x):
        if x.dim() == 3 and len(x) >= 499:
            stored.add(x.untyped_storage().data_ptr())
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        score(model, prefixes, [[random_ids(100) for _ in range(4)]])
    assert stored == {x.untyped_storage().data_ptr() for pair in prefixes[0].cache for x in pair}


def test_only_continuation_tokens_reach_the_vocabulary(tiny):
    model, rows = cpu.speed_up(with_adapter(tiny)), []
    model.lm_head.register_forward_hook(lambda _, inputs, out: rows.append(len(out)))
    for length in (5, 500):
        score(model, prefill(model, [random_ids(length)]), [[[1, 2, 3], [4]]])
        sample(model, [random_ids(length)], [0], Sampling(2, group=3), 999, 999)
    assert rows == [4, 3, 3] * 2


class Largest(TorchDispatchMode):
    """The largest block of memory behind any tensor that an operator returns."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor):
                self.size = max(self.size, x.untyped_storage().nbytes())
        return result


@needs_cuda
def test_a_12500_token_prompt_needs_no_dense_mask_on_cuda(tiny):
    model, prompt = with_adapter(tiny, torch.bfloat16, "cuda"), random_ids(12_500)
    torch.cuda.reset_peak_memory_stats()
    before, prefixes = torch.cuda.memory_allocated(), prefill(model, [prompt[:20], prompt])
    score(model, prefixes[1:], [[random_ids(16)] * 4]).logprobs.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 12_500**2 * 2  # one bf16 square


def test_memory_is_linear_in_a_12500_token_prompt(tiny):
    def footprint(length):
        model, kept, prompt = with_adapter(tiny), {}, random_ids(length)

        def keep(x):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            # The second borrows a start from the first, which is the path that needs a mask.
            prefixes = prefill(model, [prompt[:20], prompt])
            score(model, prefixes[1:], [[random_ids(16)] * 4]).logprobs.sum().backward()
        return largest.size, sum(kept.values())

    for short, long in zip(footprint(3125), footprint(12_500), strict=True):
        assert long < 4.5 * short  # the square would be 16


def test_packs_are_bounded_by_the_tokens_computed():
    start = list(range(100, 110))
    prompts = [start + [1, 1], start + [2, 2], start + [3, 3], list(range(50)), [1, 2]]
    assert list(pack_prompts(prompts, 15)) == [slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 5)]
    assert list(pack_prompts(prompts[:2], 15, [1, 1])) == [slice(0, 1), slice(1, 2)]
    assert list(pack_prompts([], 15)) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.25)])
def test_the_samplers_logprobs_equal_the_trainers(tiny, monkeypatch, device, dtype, tolerance):
    model, prompts, seen = with_adapter(tiny, dtype, device), [random_ids(30), random_ids(4)], []

    def spy(logits, uniforms, how):
        tokens = pick(logits.clone(), uniforms, how)
        seen.append((logits / 0.6).log_softmax(-1).gather(1, tokens[:, None]))
        return tokens

    monkeypatch.setattr(sampler, "pick", spy)
    groups = sample(model, prompts, [1, 2], Sampling(20, group=3, temperature=0.6), 99, 999)
    trained = score(model, prefill(model, prompts), [[c.ids for c in g] for g in groups], 0.6)
    sampled = torch.cat(seen, 1).flatten()
    torch.testing.assert_close(sampled, trained.logprobs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_decoding_writes_what_the_textbook_pass_would(tiny, device):
    """Long enough for the cache to grow, while rows finish and whole prompts are dropped."""
    model, prompts = with_adapter(tiny, device=device), [random_ids(n) for n in (3, 40, 9, 17, 5)]
    how = Sampling(300, {11, 12, 13, 14}, group=3)
    groups = sample(model, prompts, range(5), how, 50, 9999)
    lengths = sorted(len(c.ids) for group in groups for c in group)
    assert lengths[len(lengths) // 2] < 256 < lengths[-1]
    for seed, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        uniforms = torch.rand(3, 300, generator=torch.Generator().manual_seed(seed)).to(device)
        for draws, c in zip(uniforms, group, strict=True):
            logits = model(torch.tensor([prompt + c.ids], device=device))[0, len(prompt) - 1 : -1]
            agree = pick(logits, draws[: len(c.ids)], how).cpu() == torch.tensor(c.ids)
            assert (~agree).sum() <= 1  # a draw may fall within rounding of a boundary


@pytest.mark.parametrize("cache_tokens", [9999, 130])  # one batch, or batches of two
def test_prompts_computed_beforehand_give_the_same_samples(tiny, cache_tokens):
    model, prompts = with_adapter(tiny), [random_ids(n) for n in (3, 40, 9, 17, 5)]
    job = model, prompts, range(5), Sampling(8, group=2), 999, cache_tokens
    assert sample(*job, ready=prefill(model, prompts[:3])) == sample(*job)


@pytest.mark.parametrize("device", DEVICES)
def test_samples_stop_on_each_id_and_do_not_depend_on_the_batch(tiny, device):
    model = with_adapter(tiny, device=device)
    prompts = [random_ids(n) for n in (3, 40, 9, 17, 5, 60)]
    stops = set(range(0, VOCAB, 8))
    how = Sampling(20, stops, group=2)
    together = sample(model, prompts, range(6), how, 999, 9999)
    assert together == [sample(model, [p], [i], how, 999, 9999)[0] for i, p in enumerate(prompts)]
    completions = [c for group in together for c in group]
    assert len({c.ids[-1] for c in completions if c.stopped}) > 2
    for c in completions:
        assert stops.isdisjoint(c.ids[:-1])
        assert c.stopped == (c.ids[-1] in stops) and (c.stopped or len(c.ids) == 20)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.0, 0.3, 0.2]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2]).log().repeat(2000, 1)
    tokens = pick(logits, torch.arange(2000) / 2000, Sampling(1, **options))
    assert (tokens.bincount(minlength=5) / 2000).tolist() == pytest.approx(expected, abs=1e-3)


def test_the_presence_penalty_is_taken_once_from_written_tokens(tiny):
    model, prompt = with_adapter(tiny), random_ids(5)
    ((found,),) = sample(
        model, [prompt], [0], Sampling(40, temperature=0, presence_penalty=0.5), 99, 99
    )
    logits = model(torch.tensor([prompt + found.ids]))[0, len(prompt) - 1 : -1].detach()
    plain = logits.argmax(dim=1).tolist()
    for time in range(40):
        logits[time, list(set(found.ids[:time]))] -= 0.5
    assert found.ids == logits.argmax(dim=1).tolist() != plain
