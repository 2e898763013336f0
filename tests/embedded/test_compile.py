"""The attention kernel compiles for GPUs that this machine need not have, and fits their shared memory."""

import os
import subprocess
import sys

import pytest
import torch
import triton

from rlft.engines.embedded.fused import attention
from rlft.engines.embedded.paged.attention import Scoring
from rlft.engines.embedded.paged.batch import PagedBatch, TokenSpan
from rlft.engines.embedded.paged.cache import Context
from rlft.engines.embedded.paged.pool import AttentionPool, Heads
from tests.loss.test_compile import SHARED_KIB, AbsentDevice


def shared_bytes(capability, heads, decodes):
    sizes, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        sizes.append(run(self, *args, warmup=True, **options).metadata.shared)

    pool = AttentionPool(heads, None, 64, torch.device("cpu"))
    batch = PagedBatch.of([TokenSpan(Context(b"", 0, {pool: [1]}), 0, [0])], decodes, 16, for_kernels=True)
    triton.runtime.driver.set_active(AbsentDevice(capability))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", compile_only)
        patch.setattr(attention, "shared_memory", lambda _: SHARED_KIB[capability] * 1024)
        queries = torch.zeros(16, heads.queries, heads.size, dtype=heads.dtype)
        attention.attend(queries, pool, pool.add_layer(), batch, Scoring(1.0))
    return max(sizes)


def test_attention_fits_ampere_and_ada():
    # Triton chooses between its interpreter and its compiler on import.
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "tests.embedded.test_compile"], env=environment, check=True)


if __name__ == "__main__":
    for capability, size, decodes in (80, 256, True), (89, 512, False):
        assert shared_bytes(capability, Heads(8, 2, size, torch.bfloat16), decodes) <= SHARED_KIB[capability] * 1024
