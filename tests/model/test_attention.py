"""Each fast attention over a packed pass agrees with the plain one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlft.model.attention import _flash, _segment_by_segment
from rlft.model.kernels import attention as triton_attention
from rlft.model.loading import find_device
from rlft.model.packing import ScoreRule, pack
from tests.model.test_policy import make_rows

DEVICE = find_device()
LONG_SHAPES = ((301, (1, 700, 128, 43)), (1, (257,)), (129, (64, 5)))


def largest_error(attend, shapes, heads, kv_heads, size, window, dtype, softcap=None, sinks=False):
    batch = pack(make_rows(shapes), DEVICE)
    generator, tokens = torch.Generator().manual_seed(0), batch.input_ids.shape[1]
    *inputs, upstream = (
        torch.randn(tokens, count, size, generator=generator).to(DEVICE, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    inputs += [2 + torch.randn(1, heads, generator=generator).to(DEVICE, dtype)] * sinks

    def results(attend, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        rule = ScoreRule(2 * size**-0.5, window, softcap, leaves[3][0] if sinks else None)
        output = attend(*leaves[:3], batch.segments, rule)
        return output, *torch.autograd.grad(output, leaves, upstream.to(dtype))

    exact = results(_segment_by_segment, torch.float64)
    # Per token, so that one wrong row at a tile's edge cannot hide in a mean.
    return max(
        ((got - wanted).flatten(1).norm(dim=1).max() / wanted.flatten(1).norm(dim=1).max().clamp(min=1)).item()
        for got, wanted in zip(results(attend, dtype), exact, strict=True)
    )


groups = st.tuples(st.integers(1, 40), st.lists(st.integers(1, 40), min_size=1, max_size=2))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="for the interpreter: a GPU would compile each example")
@settings(max_examples=12)
@given(
    st.lists(groups, min_size=1, max_size=2),
    st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    st.sampled_from([None, None, 1, 7, 33]),
    st.sampled_from([{}, {}, dict(softcap=2.0), dict(sinks=True)]),
)
def test_the_triton_kernels_match_across_the_edges_of_tiles(shapes, heads, window, more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_attention, "choose_tilings", lambda _: [triton_attention.Tiling(32, 16, {})] * 2)
        assert largest_error(triton_attention.attend, shapes, *heads, 16, window, torch.float32, **more) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("attend", [triton_attention.attend, _flash])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype"),
    [
        (12, 2, 128, None, torch.bfloat16),
        (14, 2, 64, None, torch.bfloat16),
        (32, 8, 128, 200, torch.bfloat16),
        (4, 4, 64, None, torch.float16),
        (8, 2, 256, None, torch.float16),
    ],
)
def test_half_precision_matches_float64_at_real_sizes(attend, heads, kv_heads, size, window, dtype):
    error = largest_error(attend, LONG_SHAPES, heads, kv_heads, size, window, dtype)
    assert error < (0.02 if dtype == torch.bfloat16 else 0.003)


@pytest.mark.gpu
@pytest.mark.parametrize("tilings", ["HOPPER", "PORTABLE"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "more"),
    [
        (8, 4, 256, 200, dict(softcap=5.0)),
        (4, 1, 256, 200, {}),
        (8, 2, 256, None, {}),
        (8, 1, 512, None, {}),
        (64, 8, 64, 128, dict(sinks=True)),
        (64, 8, 64, None, dict(sinks=True)),
    ],
)
def test_wide_heads_soft_caps_and_sinks_match_float64(monkeypatch, tilings, heads, kv_heads, size, window, more):
    if tilings == "PORTABLE":
        monkeypatch.setattr(triton_attention, "HOPPER", triton_attention.PORTABLE)
    assert (
        largest_error(triton_attention.attend, LONG_SHAPES, heads, kv_heads, size, window, torch.bfloat16, **more)
        < 0.02
    )
