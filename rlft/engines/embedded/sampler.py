"""From logits to tokens, in plain torch."""

import math

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from rlft.engines.engine import Sampling


def draw_uniforms(seed: int, count: int) -> np.ndarray:
    """[count, 2] numbers in [0, 1). Each depends on the seed and its position, and on nothing else."""
    return np.random.default_rng(seed).random((count, 2), dtype=np.float32)


def block_size(vocab: int) -> int:
    """A power of two near the root of the vocabulary's size."""
    return 1 << math.ceil(math.log2(vocab) / 2)


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens [rows] and their untruncated log-probs [rows], from logits [rows, vocab] and uniforms [rows, 2].

    One uniform picks a block of the vocabulary and the other a token in it. A single running sum over the
    vocabulary would be slower, and rounding would move a sample across one of its many boundaries far more often.
    """
    logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        rows, vocab = logits.shape
        size = block_size(vocab)
        blocks = pad(truncate(logprobs.exp(), sampling), (0, -vocab % size)).view(rows, -1, size)
        block = _pick(blocks.sum(-1), uniforms[:, :1])
        tokens = block * size + _pick(blocks.take_along_dim(block[..., None], 1)[:, 0], uniforms[:, 1:])
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling that never lands on a zero weight, however the running sum was rounded."""
    sums = weights.cumsum(-1).where(weights > 0, 0)
    return (sums > uniforms * sums.amax(-1, keepdim=True)).byte().argmax(-1, keepdim=True)


def truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k, and then top-p of the rest, remove. Tokens as likely as the last one kept stay too."""
    if sampling.top_k <= 0 and sampling.top_p >= 1:
        return probs
    top, _ = probs.topk(sampling.top_k) if 0 < sampling.top_k < probs.shape[-1] else probs.sort(descending=True)
    sums = top.cumsum(-1)
    last = (sums[:, :-1] < sampling.top_p * sums[:, -1:]).sum(-1, keepdim=True)
    return probs.where(probs >= top.gather(1, last), 0)
