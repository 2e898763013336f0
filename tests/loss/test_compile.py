"""The kernels compile for GPUs that this machine need not have, and fit their shared memory."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from rlft.loss import triton_softmax
from tests.loss.reference import make_case

SHARED_KIB = {80: 163, 89: 99, 90: 227}


class AbsentDevice:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # keeps each target's kernels apart

    def get_current_stream(self, device):
        return 0


def compile_launches(capability, tiling, **case):
    """Run the loss with every launch turned into a compilation, and return the distinct kernels."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentDevice(capability))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", compile_only)
        patch.setattr(triton_softmax, "choose_tiling", lambda weight: tiling)
        make_case(width=128, vocab=512, backend="triton", **case).run()
    return compiled


def check_targets():
    capped = {"bias": True, "softcap": 30.0}
    for capability, tiling, case in [
        (80, triton_softmax.PORTABLE, {"dtype": torch.bfloat16}),
        (89, triton_softmax.PORTABLE, {"dtype": torch.float16, **capped}),
        (89, triton_softmax.FP32, {"dtype": torch.float32}),
        (90, triton_softmax.HOPPER, {"dtype": torch.bfloat16, **capped}),
    ]:
        kernels = compile_launches(capability, tiling, **case)
        products = [kernel for kernel in kernels.values() if kernel.name == "exp_kernel"]
        assert products and all("mma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"] for kernel in products)
        assert max(kernel.metadata.shared for kernel in kernels.values()) <= SHARED_KIB[capability] * 1024

    # Odd chunk sizes also move the alignment of every slice.
    triton_softmax.TritonSoftmax.chunk_tokens = 17
    for lengths in (1,), (16,), (33, 2), (128,):
        assert compile_launches(capability, tiling, lengths=lengths, **case).keys() == kernels.keys()


def test_kernels_fit_ampere_ada_and_hopper_and_do_not_depend_on_the_token_count():
    # Triton chooses between its interpreter and its compiler on import.
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "tests.loss.test_compile"], env=environment, check=True)


if __name__ == "__main__":
    check_targets()
