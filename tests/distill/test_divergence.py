"""The fused divergence against float64 autograd on whole logits."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlft.errors import UserError
from rlft.loss import Head, States, divergence_loss, triton_divergence
from rlft.loss.torch_divergence import TorchDivergence
from tests.distill.reference import divergences
from tests.loss.reference import DEVICE

BACKENDS = ["torch", "triton"]


def make_states(seed, count=7, width=24, vocab=70, dtype=torch.float32, bias=False, spread=2.0, frozen=False, **head):
    generator = torch.Generator(DEVICE).manual_seed(seed)

    def normal(*shape, scale=1.0):
        return (torch.randn(*shape, generator=generator, device=DEVICE) * scale).to(dtype)

    weight = normal(vocab, width, scale=spread / width**0.5).requires_grad_(not frozen)
    offsets = normal(vocab).requires_grad_(not frozen) if bias else None
    return States(normal(count, width).requires_grad_(), Head(weight, offsets, **head))


def leaves(states):
    tensors = states.hidden, states.head.weight, states.head.bias
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def log_softmax(states, temperature):
    head = states.head
    logits = states.hidden.double() @ head.weight.double().T
    logits = head.scale * (logits if head.bias is None else logits + head.bias.double())
    return ((head.softcap * (logits / head.softcap).tanh() if head.softcap else logits) / temperature).log_softmax(1)


def targets_of(states):
    return torch.arange(len(states.hidden), device=DEVICE) * 37 % len(states.head.weight)


def assert_matches_float64(student, teacher, beta, temperature=0.9, tolerance=1e-4, weight=0.25):
    targets = targets_of(student)
    output = divergence_loss(student, teacher, targets, temperature, beta, weight)
    gradients = torch.autograd.grad(3 * output.loss, leaves(student))
    own = log_softmax(student, temperature)
    total = divergences(own, log_softmax(teacher, temperature).detach(), beta).sum()
    assert output.loss.item() == pytest.approx(weight * total.item(), rel=1e-4, abs=1e-5 * weight)
    assert output.metrics["divergence"].item() == pytest.approx(total.item(), rel=1e-4, abs=1e-5)
    close = dict(rtol=1e-4, atol=2e-4)
    torch.testing.assert_close(output.logprobs.double(), own.gather(1, targets[:, None])[:, 0], **close)
    torch.testing.assert_close(output.entropy.double(), -(own.exp() * own).sum(1), **close)
    for actual, expected in zip(gradients, torch.autograd.grad(3 * weight * total, leaves(student)), strict=True):
        assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(triton_divergence, "BLOCK", 64)
    for kind in TorchDivergence, triton_divergence.TritonDivergence:
        monkeypatch.setattr(kind, "chunk_tokens", 3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("capped", ["student", "teacher"])
def test_unlike_heads_over_several_chunks(backend, beta, capped, small_chunks):
    heads = [dict(bias=True, scale=1.5, softcap=4.0), dict(scale=0.5)][:: 1 if capped == "student" else -1]
    student, teacher = make_states(0, count=4, backend=backend, **heads[0]), make_states(1, 4, width=40, **heads[1])
    assert_matches_float64(student, teacher, beta)


@given(
    beta=st.sampled_from([0, 0.05, 0.5, 0.95, 1]),
    temperature=st.floats(0.3, 3),
    count=st.integers(1, 9),
    vocab=st.integers(2, 90),
    frozen=st.booleans(),
    bias=st.booleans(),
)
def test_any_shape(beta, temperature, count, vocab, frozen, bias):
    shape = dict(count=count, vocab=vocab, bias=bias, dtype=torch.float64)
    assert_matches_float64(make_states(0, frozen=frozen, **shape), make_states(1, **shape), beta, temperature, 1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_probabilities_that_underflow(backend, beta):
    shape = dict(count=3, backend=backend)
    assert_matches_float64(make_states(0, **shape), make_states(1, spread=60, **shape), beta, 0.5, tolerance=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sees_a_teacher_that_is_nearly_the_student(backend, dtype):
    student = make_states(0, count=3, dtype=dtype, spread=8, backend=backend)
    teacher = student._replace(head=replace(student.head, scale=1.01))
    assert_matches_float64(student, teacher, 0.5, tolerance=2e-2, weight=1024)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_that_both_models_rule_out_change_nothing(backend):
    pair = [make_states(seed, count=2, bias=True, backend=backend) for seed in (0, 1)]
    cut = [s._replace(head=replace(s.head, weight=s.head.weight[:60], bias=s.head.bias[:60])) for s in pair]
    for states in pair:
        states.head.bias.data[60:] = -torch.inf
    losses = [divergence_loss(*each, targets_of(cut[0]), 1.0, 1).loss for each in (pair, cut)]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, leaves(pair[0]))] for loss in losses))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_teacher_gets_no_gradient_and_scoring_gives_the_same_loss(backend):
    student, teacher = make_states(0, count=2, backend=backend), make_states(1, count=2)
    loss = divergence_loss(student, teacher, targets_of(student), 1.0, 0.5).loss
    loss.backward()
    assert [leaf.grad for leaf in leaves(teacher)] == [None, None]
    with torch.no_grad():
        torch.testing.assert_close(divergence_loss(student, teacher, targets_of(student), 1.0, 0.5).loss, loss)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens_give_a_zero_gradient(backend):
    student = make_states(0, count=0, backend=backend)
    divergence_loss(student, make_states(1, count=0), targets_of(student), 1.0, 0.5).loss.backward()
    assert not student.head.weight.grad.any()


@pytest.mark.parametrize("mismatch", [{"vocab": 71}, {"count": 6}])
def test_a_teacher_of_another_shape_is_refused(mismatch):
    student = make_states(0)
    with pytest.raises(UserError, match="head"):
        divergence_loss(student, make_states(1, **mismatch), targets_of(student), 1.0, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("beta", "dtype", "head"),
    [
        (0, torch.bfloat16, {"vocab": 151_936}),
        (0.5, torch.bfloat16, {"vocab": 151_936}),
        (1, torch.bfloat16, {"vocab": 50_257, "bias": True, "softcap": 30.0}),
        (0.5, torch.float32, {"vocab": 50_257}),
    ],
)
def test_real_vocabularies(beta, dtype, head):
    shape = dict(count=2200, dtype=dtype, spread=3, **head)
    student, teacher = make_states(0, width=896, **shape), make_states(1, width=1536, **shape)
    assert_matches_float64(student, teacher, beta, tolerance=1e-2 if dtype == torch.bfloat16 else 1e-3)


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_logits_and_the_host_never_waits():
    student, teacher = (make_states(seed, 16_384, 256, 151_936, torch.bfloat16) for seed in (0, 1))
    targets = targets_of(student)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        divergence_loss(student, teacher, targets, 1.0, 0.5).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - sum(leaf.nbytes for leaf in leaves(student)) < 3 * 2**30


def compile_for_gpus():
    import triton

    from tests.loss.test_compile import AbsentDevice

    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *a, warmup, **k: compiled.append(run(self, *a, warmup=True, **k))
    for capability, beta, softcap, learns in (80, 0.5, None, True), (90, 0, 30.0, True), (90, 1, None, False):
        triton.runtime.driver.set_active(AbsentDevice(capability))
        states = make_states(0, vocab=512, dtype=torch.bfloat16, softcap=softcap, backend="triton")
        with torch.set_grad_enabled(learns):
            divergence_loss(states, states, targets_of(states), 1.0, beta)
        assert f"sm_{capability}" in compiled.pop().asm["ptx"]


def test_the_kernel_compiles_for_ampere_and_hopper():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}  # Triton reads this on import
    subprocess.run([sys.executable, "-m", "tests.distill.test_divergence"], env=environment, check=True)


if __name__ == "__main__":
    compile_for_gpus()
