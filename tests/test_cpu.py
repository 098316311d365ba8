"""A model's CPU twin, against the model itself."""

import gc
import weakref

import pytest
import torch
from naive import naive_logprobs, random_ids, with_adapter
from tiny import write_checkpoint

import cpu
import cpu_layers
import lora
from model import load_model, native_dtype
from shared_prompt import prefill, score

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="no twin on this CPU"
)
needs_bf16 = pytest.mark.skipif(native_dtype(CPU) != torch.bfloat16, reason="no native bf16")


def logprobs_and_gradient(model, logprobs_of, cases):
    """Over several backward passes, as in a step."""
    model.zero_grad()
    found = []
    for prompt, ids in cases:
        found.append(logprobs_of(prompt, ids))
        (found[-1] @ torch.linspace(-1, 2, len(ids))).backward()
    return torch.cat(found), torch.cat([p.grad.flatten() for p in lora.parameters(model).values()])


def through(model):
    return lambda prompt, ids: score(model, prefill(model, [prompt]), [[ids]]).logprobs


@pytest.mark.parametrize("saving", [None, "lean", "recompute"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_the_twin_has_the_textbook_values_and_gradient(tmp_path, monkeypatch, kind, saving):
    monkeypatch.setattr(cpu_layers, "ROWS", 100)  # so that the longer prompt goes in pieces
    model = with_adapter(write_checkpoint(tmp_path, kind))
    for name, weight in model.named_parameters():
        if name.endswith(("norm.weight", "bias")):
            weight.data += 0.3 * torch.randn_like(weight)
    model.layers[1].input_layernorm.weight.data[3] = 0
    cases = [(random_ids(140), random_ids(9)), (random_ids(5), random_ids(20))]
    expected = logprobs_and_gradient(model, lambda p, c: naive_logprobs(model, p, c, 1), cases)
    model.lean, model.recompute = saving == "lean", saving == "recompute"
    twin = cpu.speed_up(model)
    assert twin is not model and cpu.speed_up(twin) is twin
    found = logprobs_and_gradient(model, through(twin), cases)
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-3)


@needs_bf16
def test_in_bf16_the_twin_is_about_as_close_to_fp32_as_the_model_is(tiny):
    exact, model = with_adapter(tiny), with_adapter(tiny, torch.bfloat16)
    cases = [(random_ids(140), random_ids(40)) for _ in range(4)]
    truth = logprobs_and_gradient(exact, through(exact), cases)
    plain = logprobs_and_gradient(model, through(model), cases)
    fast = logprobs_and_gradient(model, through(cpu.speed_up(model)), cases)
    for right, usual, ours in zip(truth, plain, fast, strict=True):
        assert (ours - right).norm() < 1.5 * (usual - right).norm()


def test_a_small_update_survives_being_merged_into_bf16():
    base = torch.nn.Linear(512, 512, dtype=torch.bfloat16).requires_grad_(False)
    base.weight.copy_(torch.randn(512, 512).sign() * (1.1 + 0.8 * torch.rand(512, 512)))
    adapter = lora.LoRA(base, 4, 4, 0.0, torch.Generator())
    adapter.B.data.normal_(std=0.01)
    update = adapter.merged_weight() - base.weight
    assert adapter.merged_weight().bfloat16().equal(base.weight)  # all lost, rounded to nearest
    kept = cpu_layers.merged_weight(adapter).float() - base.weight
    assert (kept * update).sum() / update.square().sum() == pytest.approx(1, abs=0.03)
    assert kept.abs().max() <= 2**-7  # one bf16 step


def test_the_backward_pass_redoes_no_product(tiny, monkeypatch):
    calls, value = [], cpu_layers.Fused.value
    monkeypatch.setattr(cpu_layers.Fused, "value", lambda *args: calls.append(1) or value(*args))
    loss = through(cpu.speed_up(with_adapter(tiny)))(random_ids(9), random_ids(4)).sum()
    before = len(calls)
    loss.backward()
    assert len(calls) == before > 0


def test_a_lean_graph_stores_nothing_as_wide_as_the_mlp(tiny):
    twin, prompt = cpu.speed_up(with_adapter(tiny)), random_ids(33)

    def stored_shapes(lean):
        shapes, twin.lean = set(), lean
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or x, id):
            prefill(twin, [prompt])
        return shapes

    assert stored_shapes(False) - stored_shapes(True) == {(32, 2 * twin.shape.mlp_channels)}


def test_a_twin_leaves_its_model_alone_and_is_freed_at_once(tiny):
    model, ids = with_adapter(tiny), torch.tensor([random_ids(9)])
    before = model(ids)
    gc.disable()
    try:
        twin = cpu.speed_up(model)
        through(twin)(random_ids(9), random_ids(4)).sum().backward()
        copy = weakref.ref(twin.layers[0].mlp.down)
        del twin
        assert copy() is None
    finally:
        gc.enable()
    assert model(ids).equal(before)


def test_a_twin_does_not_keep_its_models_projections_alive(tiny):
    model = load_model(tiny, "float32", "cpu")
    weight, twin = weakref.ref(model.layers[0].mlp.up_proj.weight), cpu.speed_up(model)
    expected = through(model)([5, 6, 7], [8, 9])
    del model
    assert weight() is None
    torch.testing.assert_close(through(twin)([5, 6, 7], [8, 9]), expected)


def test_a_large_model_and_one_with_dropout_have_no_twin(tiny, monkeypatch):
    model = load_model(tiny, "float32", "cpu")
    lora.add(model, 4, 8, dropout=0.1)
    assert cpu.speed_up(model.train()) is model
    assert cpu.speed_up(model.eval()) is not model
    monkeypatch.setattr(cpu, "MOST_BYTES", 1000)
    assert cpu.speed_up(model) is model
