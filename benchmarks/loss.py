"""Time the head and loss, forward and backward: rlft, TRL's head, both Liger losses and the bare matrix products.

python -m benchmarks.loss [--json] [--chart loss.svg]     # on a GPU; --smoke runs tiny shapes anywhere
"""

import argparse
import json
import random
import statistics
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from liger_kernel.transformers.grpo_loss import triton_grpo_loss
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

from rlft.arguments.objective import ObjectiveArguments
from rlft.loss import Head, LossInputs, policy_loss, row_weights, score_tokens

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPERATURE, EPSILON, LOGIT_SPREAD = 0.9, 0.2, 3.0
LIGER_MAX_LOGITS = 6e9  # it pads, and its Triton loss holds them all
GIB = 2**30

Step = Callable[[], Any]


@dataclass(frozen=True)
class Shape:
    hidden: int
    vocab: int
    tokens: int
    longest: int = 1024
    rows: int | None = None  # ragged rows; None means that every row is as long as the longest
    level: str = "token"
    frozen: bool = False

    def lengths(self) -> list[int]:
        if self.rows is None:
            return [self.longest] * (self.tokens // self.longest)
        draw = random.Random(0)
        shares, lengths = [draw.lognormvariate(0, 0.6) for _ in range(self.rows)], [1] * self.rows
        for _ in range(self.tokens - self.rows):
            growing = (row for row in range(self.rows) if lengths[row] < self.longest)
            lengths[min(growing, key=lambda row: lengths[row] / shares[row])] += 1
        return lengths

    def __str__(self) -> str:
        rows = f"ragged in {self.rows} rows" if self.rows else f"in rows of {self.longest:,}"
        notes = ", sequence" * (self.level == "sequence") + ", frozen" * self.frozen
        return f"{self.hidden} × {self.vocab:,}: {self.tokens:,} {rows}{notes}"


RAGGED = Shape(1536, 151_936, 15_014, rows=32)
SHAPES = [
    RAGGED,
    replace(RAGGED, frozen=True),
    replace(RAGGED, level="sequence"),
    Shape(1536, 151_936, 16_384),
    Shape(4096, 151_936, 16_384),
    Shape(4096, 151_936, 16_384, frozen=True),
    Shape(4096, 32_000, 8192, rows=20, level="sequence"),
    Shape(896, 151_936, 8192),
    Shape(896, 151_936, 8192, frozen=True),
    Shape(896, 32_000, 8192),
    Shape(1600, 50_257, 16_384),
    Shape(8192, 262_144, 8192),
    Shape(896, 32_000, 512, 128),
    Shape(896, 32_000, 512, 128, level="sequence", frozen=True),
    Shape(1536, 151_936, 2048, 256),
    Shape(8192, 262_144, 512, 128),
    Shape(1536, 151_936, 131_072, 32_768),
    Shape(1536, 151_936, 65_536, 32_768, level="sequence", frozen=True),
    Shape(1536, 151_936, 65_536, 32_768, level="sequence"),
]
SMOKE_SHAPES = [Shape(32, 300, 40, 16, rows=4), Shape(32, 300, 32, 16, level="sequence", frozen=True)]


class Work:
    """One batch in bf16, and each contender's way through it. Each gets the layout that it is fastest on."""

    def __init__(self, shape: Shape) -> None:
        torch.manual_seed(0)
        self.shape, self.lengths = shape, shape.lengths()
        self.hidden = torch.randn(shape.tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
        self.weight = self.hidden.new_empty(shape.vocab, shape.hidden).normal_(std=LOGIT_SPREAD / shape.hidden**0.5)
        self.targets = torch.cat([self._sample(part) for part in self.hidden.split(2048)])
        logprobs = score_tokens(self.hidden, Head(self.weight), self.targets, TEMPERATURE).logprobs
        self.old = logprobs + 0.05 * torch.randn_like(logprobs)
        self.advantages = torch.randn(len(self.lengths), device=DEVICE)
        self.mask = self.padded(torch.ones_like(self.old))
        self.places, self.padded_old = self.mask.flatten().nonzero()[:, 0], self.padded(self.old)
        self.hidden.requires_grad_()
        self.weight.requires_grad_(not shape.frozen)

    def _sample(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.T / TEMPERATURE
        return (logits - torch.empty_like(logits).exponential_().log_()).argmax(1)

    def padded(self, values: Tensor) -> Tensor:
        return pad_sequence(list(values.detach().split(self.lengths)), batch_first=True)

    def backward(self, loss: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, [hidden] if self.shape.frozen else [hidden, self.weight])

    def objective(self, logprobs: Tensor, entropy: Tensor) -> tuple[Tensor, list[Tensor]]:
        """TRL's `grpo` loss and the metrics that rlft also gives, without TRL's waits for the device."""
        logprobs = logprobs.new_zeros(self.mask.numel()).index_copy(0, self.places, logprobs).view_as(self.mask)
        log_ratio, lengths = logprobs - self.padded_old, self.mask.sum(1, keepdim=True)
        if self.shape.level == "sequence":
            log_ratio = (log_ratio * self.mask).sum(1, keepdim=True) / lengths
        ratio, advantages = log_ratio.exp(), self.advantages[:, None]
        terms = -torch.min(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
        low, high = (ratio < 1 - EPSILON) & (advantages < 0), (ratio > 1 + EPSILON) & (advantages > 0)
        metrics = [entropy.sum(), *((clipped * self.mask).sum() for clipped in (low, high, low | high))]
        return ((terms * self.mask).sum(1, keepdim=True) / lengths).mean(), metrics

    def products(self) -> Step:
        """cuBLAS alone, in pieces large enough to reach its full speed, on an aligned vocabulary."""
        weight = self.weight.detach()[: self.shape.vocab // 64 * 64]

        def step() -> None:
            for hidden in self.hidden.detach().split(16_384):
                logits = hidden @ weight.T
                logits @ weight
                if not self.shape.frozen:
                    logits.T @ hidden

        return step

    def rlft(self) -> Step:
        options = ObjectiveArguments(beta=0.0, epsilon=EPSILON, importance_sampling_level=self.shape.level)
        weights = torch.tensor(row_weights(options, self.lengths, len(self.lengths), self.shape.longest), device=DEVICE)
        inputs = LossInputs(self.targets, self.lengths, self.advantages, weights, self.old)

        def step() -> tuple[Tensor, ...]:
            output = policy_loss(self.hidden, Head(self.weight), inputs, options, TEMPERATURE)
            return output.logprobs, *self.backward(output.loss, self.hidden)

        return step

    def trl(self) -> Step:
        def step() -> tuple[Tensor, ...]:
            arguments = (self.targets, TEMPERATURE, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy",))
            logprobs, entropy, *_ = ChunkedLogProbFunction.apply(self.hidden, self.weight, None, *arguments)
            return logprobs.detach(), *self.backward(self.objective(logprobs, entropy.detach())[0], self.hidden)

        return step

    def _liger_options(self) -> dict[str, Any]:
        return {
            "temperature": TEMPERATURE,
            "beta": 0.0,
            "loss_type": "grpo",
            "importance_sampling_level": self.shape.level,
        }

    def liger_triton(self) -> Step:
        hidden = torch.nn.functional.pad(self.padded(self.hidden), (0, 0, 0, 1)).requires_grad_()  # it drops the last
        inputs = (self.padded_old, None, self.padded(self.targets), self.advantages, self.mask.int())
        options = {"eps_low": EPSILON, "eps_high": EPSILON, "reduce": True, **self._liger_options()}
        return lambda: self.backward(triton_grpo_loss(hidden @ self.weight.T, *inputs, **options)[0], hidden)

    def liger_chunked(self) -> Step:
        hidden = self.padded(self.hidden).requires_grad_()
        inputs = (hidden, self.weight, self.padded(self.targets), self.mask, self.advantages)
        loss = LigerFusedLinearGRPOLoss(
            compiled=False, use_ref_model=False, chunk_size=len(hidden), **self._liger_options()
        )
        return lambda: self.backward(loss(*inputs, old_per_token_logps=self.padded_old)[0], hidden)

    def float64(self) -> tuple[Tensor, ...]:
        hidden, weight = (leaf.detach().double().requires_grad_() for leaf in (self.hidden, self.weight))

        def score(span: Tensor) -> Tensor:
            logits = hidden[span] @ weight.T / TEMPERATURE
            return -torch.nn.functional.cross_entropy(logits, self.targets[span], reduction="none")

        spans = torch.arange(len(hidden), device=DEVICE).split(2048)
        logprobs = torch.cat([checkpoint(score, span, use_reentrant=False) for span in spans])
        return logprobs.detach(), *torch.autograd.grad(self.objective(logprobs, torch.zeros(()))[0], [hidden, weight])


def two_calls(step: Step) -> tuple[float, float]:
    """Milliseconds of a call on an idle device, and of one queued behind it, as the head is behind the backbone."""
    if DEVICE == "cpu":
        first, second = timeit.repeat(step, number=1, repeat=2)
        return 1000 * first, 1000 * second
    start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda.synchronize()
    start.record()
    for event in middle, end:
        step()
        event.record()
    end.synchronize()
    return start.elapsed_time(middle), middle.elapsed_time(end)


def extra_gib(work: Work, step: Step) -> float | None:
    """The peak memory of a step, less its inputs and the bf16 gradients that it returns."""
    if DEVICE != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    gradients = work.hidden.nbytes + work.weight.nbytes * work.weight.requires_grad
    return (torch.cuda.max_memory_allocated() - before - gradients) / GIB


def median_times(steps: dict[str, Step], shape: Shape) -> dict[str, dict[str, float]]:
    """Contenders take turns in changing order, because a GPU's clock follows its recent power draw."""
    times = {name: [two_calls(step)] for name, step in steps.items()}
    floor = times["products"][0][1]
    racing = [name for name in steps if times[name][0][1] < max(5 * floor, 20)]  # the others get no further turn
    turns = 17 if shape in SHAPES[:2] else 7 if floor < 50 else 3
    for _ in range(turns - 1):
        for name in random.sample(racing, len(racing)):
            times[name].append(two_calls(steps[name]))
    return {
        key: {name: statistics.median(turn[call] for turn in found) for name, found in times.items()}
        for call, key in enumerate(["ms_from_idle", "ms"])
    }


def measure(shape: Shape) -> dict[str, Any]:
    work = Work(shape)
    steps = {"products": work.products(), "rlft": work.rlft(), "trl": work.trl()}
    if work.mask.numel() * shape.vocab <= LIGER_MAX_LOGITS:
        if shape.rows and shape.level == "token":  # it takes ten times as long as the others, on every shape
            steps["liger_chunked"] = work.liger_chunked()
        if DEVICE == "cuda":
            steps["liger_triton"] = work.liger_triton()
    memory = {name: extra_gib(work, step) for name, step in steps.items()}  # also warms up
    return {"name": str(shape), **asdict(shape), **median_times(steps, shape), "extra_gib": memory}


def errors(shape: Shape) -> dict[str, dict[str, float]]:
    """Against float64: the mean error of the log-probs, and the relative error of each gradient."""
    work = Work(shape)
    exact, result = work.float64(), {}
    for name, step in ("rlft", work.rlft()), ("trl", work.trl()):
        logprobs, hidden, weight = (value.double() - truth for value, truth in zip(step(), exact, strict=True))
        result[name] = {
            "logprobs": logprobs.abs().mean().item(),
            "hidden_gradient": (hidden.norm() / exact[1].norm()).item(),
            "weight_gradient": (weight.norm() / exact[2].norm()).item(),
        }
    return result


def table(report: dict[str, Any]) -> str:
    lines = [
        "| Hidden × vocabulary: tokens | Products | rlft | TRL | Liger Triton | Liger chunked | rlft / products "
        "| TRL / rlft |",
        "|---" * 8 + "|",
    ]
    for row in report["shapes"]:
        ms, idle, gib = row["ms"], row["ms_from_idle"], row["extra_gib"]
        cells = [
            "-" if name not in ms else f"{ms[name]:.1f}" + ("" if gib[name] is None else f" ({gib[name]:.1f})")
            for name in ("rlft", "trl", "liger_triton", "liger_chunked")
        ]
        ratios = [
            f"{ms[slow] / ms[fast]:.2f} [{idle[slow] / idle[fast]:.2f}]"
            for slow, fast in [("rlft", "products"), ("trl", "rlft")]
        ]
        lines.append(f"| {' | '.join([row['name'], format(ms['products'], '.1f'), *cells, *ratios])} |")
    lines += ["", f"{report['device']}: ms (GiB beyond the gradients), ratio [from idle]. Errors against float64:"]
    for name, found in report["errors"].items():
        lines.append(f"{name}: " + ", ".join(f"{what} {error:.2g}" for what, error in found.items()))
    return "\n".join(lines)


def draw_chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["shapes"]
    figure = Figure(figsize=(9.5, 0.42 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    bars = {"rlft": ("rlft", "#0b7285"), "trl": ("TRL", "#e8a33d"), "liger_triton": ("Liger Triton", "#adb5bd")}
    for offset, (name, (label, color)) in enumerate(bars.items()):
        timed = {place: row["ms"]["products"] / row["ms"][name] for place, row in enumerate(rows) if name in row["ms"]}
        axes.barh(
            [place + 0.27 * (offset - 1) for place in timed], list(timed.values()), 0.27, label=label, color=color
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
    axes.set(xlabel=f"Speed as a share of the bare products', {report['device']}", ylim=(len(rows) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--chart", type=Path, help="also draw a chart into this file")
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, to check that it runs")
    args = parser.parse_args(arguments)
    if DEVICE == "cpu" and not args.smoke:
        parser.error("the real shapes need a CUDA device. Try --smoke.")
    random.seed(0)
    shapes = SMOKE_SHAPES if args.smoke else SHAPES
    report = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU",
        "torch": torch.__version__,
        "errors": errors(shapes[0]),
        "shapes": [measure(shape) for shape in shapes],
    }
    print(json.dumps(report, indent=1) if args.json else table(report))
    if args.chart:
        draw_chart(report, args.chart)


if __name__ == "__main__":
    main()
