"""Which model is trained, and which of its weights."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Literal

from rlft.arguments.fields import REQUIRED, Arguments, option

LORA = {"tuner_type": ("lora",)}


class ModelArguments(Arguments):
    """Model"""

    model: str = option(REQUIRED, "Hugging Face model id or folder.", folder=True)
    model_revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    torch_dtype: Literal["bfloat16", "float16", "float32"] | None = option(
        None, "Precision of the weights. Default: the model's on a GPU, float32 on a CPU."
    )
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own Python code.")
    template: str | None = option(
        None, "ms-swift's name for the model's own chat template, which is always the one used. It is only checked."
    )
    adapters: tuple[str, ...] = option((), "A LoRA adapter from earlier training to start from.", single=True)
    quant_method: Literal["bnb"] | None = option(None, "Quantise the frozen base weights (QLoRA).")
    quant_bits: Literal[4, 8] = option(4, "Bits per quantised weight.", only_if={"quant_method": ("bnb",)})
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option(
        "nf4", "The 4-bit format.", only_if={"quant_method": ("bnb",), "quant_bits": (4,)}
    )

    def problems(self) -> Iterator[str]:
        if self.quant_method and not find_spec("bitsandbytes"):
            yield f"--quant_method {self.quant_method} needs bitsandbytes. Run: pip install bitsandbytes"


class TunerArguments(Arguments):
    """Tuner"""

    tuner_type: Literal["lora", "full"] = option(
        "lora", "Train a LoRA adapter or all weights.", aliases=("train_type",)
    )
    lora_rank: int = option(8, "Rank of the adapter.", at_least=1, at_most=16_384, only_if=LORA)
    lora_alpha: int = option(32, "The adapter is scaled by lora_alpha / lora_rank.", at_least=1, only_if=LORA)
    use_rslora: bool = option(False, "Scale by lora_alpha / sqrt(lora_rank) instead.", only_if=LORA)
    target_modules: tuple[str, ...] = option(
        ("all-linear",),
        "Layers that get an adapter. all-linear is all linear layers but the head, routers and routed experts.",
        only_if=LORA,
    )
