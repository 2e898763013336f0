"""Memory grows with a row's length, and not with its square."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlft.arguments.model import TunerArguments
from rlft.arguments.optimization import PerformanceArguments
from rlft.engines.embedded import forward
from rlft.engines.embedded.stock import CachedDecoder
from rlft.engines.engine import Sampling
from rlft.model import attention, checkpointing
from rlft.model.checkpointing import Checkpointing
from rlft.model.packing import ScoreRule, pack
from rlft.model.policy import Policy
from tests.embedded.helpers import decode, gaps, make_requests, paged, run
from tests.model.test_attention import groups
from tests.model.test_families import make
from tests.model.test_policy import (
    DEVICE,
    assert_fused_matches_plain,
    assert_matches_plain,
    make_rows,
    probe_loss,
    with_adapter,
)
from tests.tiny import FAMILIES, make_model

CPU = torch.device("cpu")


class Largest(TorchDispatchMode):
    """The most bytes in any one tensor that is made inside this block."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each)]
        self.size = max([self.size, *made])
        return result


def growth(work):
    """Of the largest tensor, from rows of 1,024 tokens to rows of four times as many."""
    sizes = []
    for length in (1024, 4096):
        with Largest() as largest:
            work(length)
        sizes.append(largest.size)
    return sizes[1] / sizes[0]


@pytest.mark.skipif(DEVICE != CPU, reason="a GPU has kernels that need no mask")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2"])
@pytest.mark.parametrize("long_part", ["prompt", "completion"])
def test_an_update_takes_memory_in_proportion(family, long_part):
    policy = Policy(make(family, num_attention_heads=2), CPU, PerformanceArguments())
    shape = {"prompt": lambda length: (length, (4, 4)), "completion": lambda length: (9, (length,))}[long_part]
    assert growth(lambda length: policy.learn(make_rows([shape(length)]), probe_loss)) < 4.5


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2"])
def test_sampling_takes_memory_in_proportion(family, monkeypatch):
    monkeypatch.setattr(forward, "PIECE_PAIRS", 2**18)
    model, sampling = make_model(family, num_attention_heads=2), Sampling(max_tokens=2)
    assert growth(lambda length: decode(CachedDecoder, model, make_requests((length, 9), group=1), sampling)) < 4.5
    assert growth(lambda length: run(paged(model), make_requests((length, 9), group=1), sampling)) < 4.5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_that_is_read_in_pieces_gives_the_same_logprobs(family, monkeypatch):
    monkeypatch.setattr(forward, "PIECE_PAIRS", 0)
    monkeypatch.setattr(forward, "SHORTEST_PIECE", 5)
    model, requests = make_model(family), make_requests((21, 3, 12))
    assert gaps(model, requests, decode(CachedDecoder, model, requests, Sampling(max_tokens=3))).max() < 1e-4


@given(st.lists(groups, min_size=1, max_size=3), st.none() | st.integers(1, 45), st.sampled_from([1, 7, 512]))
def test_attention_in_blocks_is_that_of_one_whole_mask(shapes, window, block):
    batch = pack(make_rows(shapes), DEVICE)
    positions = batch.position_ids[0]
    visible = torch.zeros(len(positions), len(positions), dtype=torch.bool, device=DEVICE)
    for start, length, shared_start, shared in batch.segments.spans:
        own = visible[start : start + length]
        own[:, start : start + length] = own[:, shared_start : shared_start + shared] = True
    distance = positions[:, None] - positions
    visible &= (distance >= 0) & (distance < (window or len(positions)))
    torch.manual_seed(0)
    inputs = [torch.randn(len(positions), 2, 16, device=DEVICE, requires_grad=True) for _ in range(3)]
    expected = scaled_dot_product_attention(*(each.transpose(0, 1) for each in inputs), visible).transpose(0, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MASK_ROWS", block)
        actual = attention._segment_by_segment(*inputs, batch.segments, ScoreRule(0.25, window))
    upstream = torch.randn_like(actual)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.fixture
def small_tiles(monkeypatch):
    for module in "checkpointing", "policy":
        monkeypatch.setattr(f"rlft.model.{module}.TILE_TOKENS", 7)
    monkeypatch.setattr(checkpointing, "BLOCK_BYTES", 1024)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "multimodal gemma4", "gpt_oss", "phi3", "lfm2"])
def test_offloading_and_tiling_keep_the_scores_and_the_gradient(small_tiles, family):
    policy = Policy(make(family), DEVICE, PerformanceArguments())
    assert_matches_plain(policy, 1e-4, checkpointing=Checkpointing.OFFLOADED)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen2", ("all-linear",)), ("glm4_moe", ()), ("qwen3_moe", ("gate_proj", "up_proj", "down_proj"))],
)
def test_fused_layers_keep_them_too(small_tiles, family, targets):
    model = with_adapter(make(family), TunerArguments(target_modules=targets)) if targets else make(family)
    assert_fused_matches_plain(model, checkpointing=Checkpointing.OFFLOADED, summing=True)


@pytest.mark.parametrize("mode", [Checkpointing.ON, Checkpointing.OFFLOADED])
def test_offloading_frees_each_layers_input_and_tiling_makes_no_wide_tensor(monkeypatch, mode):
    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 128)
    policy = Policy(make_model(intermediate_size=1024, num_hidden_layers=3).to(DEVICE), DEVICE, PerformanceArguments())
    inputs, freed = [], []
    for layer in policy.lm.model.layers:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))

    def loss(*given):
        freed.extend(each.expired() for each in inputs)
        return probe_loss(*given)

    with Largest() as largest:
        policy.learn(make_rows([(1024, (1,))]), loss, checkpointing=mode)
    assert freed == [mode == Checkpointing.OFFLOADED] * 3
    assert (largest.size < 1024 * 1024 * 4) == (mode == Checkpointing.OFFLOADED)


def test_a_full_host_counts_as_running_out_of_memory(monkeypatch):
    policy = Policy(make_model().to(DEVICE), DEVICE, PerformanceArguments())
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**30))
    with pytest.raises(torch.OutOfMemoryError, match="host"):
        policy.learn(make_rows(), probe_loss, checkpointing=Checkpointing.OFFLOADED)
