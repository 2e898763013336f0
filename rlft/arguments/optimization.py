"""How many completions make a step, and how a step changes the weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

from rlft.arguments.fields import Arguments, option

LEARNING_RATES = {"lora": 1e-4, "full": 1e-5}
STEP_ROWS = 16  # the default of every method but GRPO
MOST_EPOCHS = 1_000_000


class OptimizationArguments(Arguments):
    """Optimisation"""

    per_device_train_batch_size: int | None = option(
        None,
        "Completions per device in one micro-batch. Default: the smallest size that gives whole groups.",
        at_least=1,
    )
    gradient_accumulation_steps: int | None = option(
        None,
        f"Micro-batches per optimizer step. Default: 1 in grpo, else enough for {STEP_ROWS} rows over all devices.",
        at_least=1,
    )
    num_train_epochs: float = option(3.0, "Passes over the prompts.", above=0, at_most=MOST_EPOCHS)
    max_steps: int = option(-1, "Optimizer steps; overrides num_train_epochs unless it is -1.", at_least=-1)
    learning_rate: float | None = option(None, "Peak learning rate. Default: 1e-4 with LoRA, else 1e-5.", at_least=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = option(
        "cosine", "Shape of the learning rate over the run."
    )
    warmup_ratio: float = option(0.0, "Share of the steps spent warming up.", at_least=0, at_most=1)
    warmup_steps: int = option(0, "Steps spent warming up; overrides warmup_ratio unless it is 0.", at_least=0)
    weight_decay: float = option(0.1, "AdamW's weight decay. Biases and norms are exempt.", at_least=0)
    adam_beta1: float = option(0.9, "AdamW's first-moment decay.", at_least=0, below=1)
    adam_beta2: float = option(0.95, "AdamW's second-moment decay.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 turns clipping off.", at_least=0)
    seed: int = option(42, "Seed of the sampling and of new adapter weights.", at_least=0)

    def accumulating(self, step_rows: int, device_rows: int, devices: int) -> Self:
        """Unless the number of micro-batches was given, take enough of them for a step of this size."""
        steps = self.gradient_accumulation_steps or math.ceil(step_rows / (device_rows * devices))
        return replace(self, per_device_train_batch_size=device_rows, gradient_accumulation_steps=steps)

    def for_tuner(self, tuner_type: str) -> Self:
        return replace(self, learning_rate=LEARNING_RATES[tuner_type]) if self.learning_rate is None else self

    def problems(self) -> Iterator[str]:
        if self.max_steps == 0:
            yield "--max_steps 0 would train nothing. Use -1 to follow num_train_epochs, or --dry_run true to check."


class PerformanceArguments(Arguments):
    """Speed and memory (none of these changes the gradient)"""

    mini_batch_size: int | None = option(None, "The most completions in one forward and backward pass.", at_least=1)
    max_tokens_per_pass: int | None = option(
        None, "The most tokens in one forward and backward pass. Default: what free memory allows.", at_least=1
    )
    gradient_checkpointing: bool | None = option(
        None, "Recompute activations to save memory. Default: only when memory needs it."
    )
    padding_free: bool = option(True, "Pack rows without padding and compute each prompt once, where that is exact.")
    use_liger_kernel: bool = option(True, "Use fused norms, MLPs and RoPE on a GPU, where they are exact.")
