"""Time the embedded engine beside transformers' `generate` and vLLM, on the same prompts and stop tokens.

python -m benchmarks.sampling [--engines rlft generate vllm] [--shape 1.5b] [--workload math] [--json]
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from benchmarks import workloads
from benchmarks.output import conclude, make_parser, say
from rlft.data.sample import Prefix
from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.engine import Request, Sampling

# Prompts and a seed in, the length of each completion out.
Sampler = Callable[[list[list[int]], int], list[int]]


def rlft_sampler(model: PreTrainedModel, sampling: Sampling, args: argparse.Namespace) -> Sampler:
    engine = EmbeddedEngine(model, workloads.make_tokenizer(args.shape))

    def sample(prompts: list[list[int]], seed: int) -> list[int]:
        rows = [prefix for prefix in map(Prefix.of, prompts) for _ in range(args.group)]
        engine.publish(seed)
        completions = engine.generate_all([Request(row, seed * len(rows) + i, sampling) for i, row in enumerate(rows)])
        return [len(completion.token_ids) for completion in completions]

    return sample


def lora_sampler(model: PreTrainedModel, sampling: Sampling, args: argparse.Namespace) -> Sampler:
    return rlft_sampler(get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).eval(), sampling, args)


def generate_sampler(model: PreTrainedModel, sampling: Sampling, args: argparse.Namespace) -> Sampler:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each length, which would slow this peer
    stops = list(sampling.stop_token_ids)

    def sample(prompts: list[list[int]], seed: int) -> list[int]:
        width = max(map(len, prompts))
        ids = torch.tensor([[workloads.PAD] * (width - len(row)) + row for row in prompts], device=model.device)
        torch.manual_seed(seed)
        output = model.generate(
            ids,
            attention_mask=ids != workloads.PAD,
            do_sample=True,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            num_return_sequences=args.group,
            max_new_tokens=sampling.max_tokens,
            eos_token_id=stops,
        )
        is_stop = torch.isin(output[:, width:].cpu(), torch.tensor(stops))
        return torch.where(is_stop.any(1), is_stop.byte().argmax(1) + 1, sampling.max_tokens).tolist()

    return sample


def vllm_sampler(model: PreTrainedModel, sampling: Sampling, args: argparse.Namespace) -> Sampler:
    from vllm import LLM, SamplingParams

    length = workloads.WORKLOADS[args.workload].longest_prompt + sampling.max_tokens
    torch.cuda.empty_cache()  # vLLM runs in another process, and counts what this one still holds
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        workloads.make_tokenizer(args.shape).save_pretrained(folder)
        engine = LLM(folder, max_model_len=length, gpu_memory_utilization=args.vllm_memory)
    # No seed: a generator per request would slow this peer.
    options = SamplingParams(
        n=args.group,
        max_tokens=sampling.max_tokens,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        stop_token_ids=list(sampling.stop_token_ids),
        logprobs=0,
        detokenize=False,
    )

    def sample(prompts: list[list[int]], seed: int) -> list[int]:
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
        return [len(completion.token_ids) for output in outputs for completion in output.outputs]

    return sample


SAMPLERS = {"rlft": rlft_sampler, "rlft-lora": lora_sampler, "generate": generate_sampler, "vllm": vllm_sampler}


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    """One call to warm up, then `repeats` timed calls, each on new prompts."""
    sampling = Sampling(
        max_tokens=workloads.WORKLOADS[args.workload].max_completion,
        top_k=args.top_k,
        top_p=args.top_p,
        stop_token_ids=tuple(workloads.stop_token_ids(args.workload, args.shape)),
    )
    sample = SAMPLERS[name](workloads.make_model(args.shape, args.device), sampling, args)
    calls = []
    for seed in range(args.repeats + 1):
        groups = workloads.make_groups(args.workload, seed, args.shape, args.prompts, group=0)
        start = time.perf_counter()
        lengths = sample([prompt for prompt, _ in groups], seed)
        calls.append((time.perf_counter() - start, lengths))
    seconds = sum(duration for duration, _ in calls[1:])
    lengths = [length for _, call in calls[1:] for length in call]
    return {
        "first_call_seconds": calls[0][0],
        "seconds": seconds / args.repeats,
        "tokens_per_second": sum(lengths) / seconds,
        "mean_length": statistics.mean(lengths),
        "mean_length_error": statistics.stdev(lengths) / math.sqrt(len(lengths)),
    }


def sampled_alike(first: dict[str, float], second: dict[str, float]) -> bool:
    error = math.hypot(first["mean_length_error"], second["mean_length_error"])
    return abs(first["mean_length"] - second["mean_length"]) <= 3.5 * error


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--engines", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--shape", choices=workloads.SHAPES, default="1.5b")
    parser.add_argument("--layers", type=int, help="cut the model to so many layers")
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="math")
    parser.add_argument("--prompts", type=int, default=workloads.PROMPTS)
    parser.add_argument("--group", type=int, default=workloads.GROUP)
    parser.add_argument("--top_k", type=int, default=0)
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--vllm_memory", type=float, default=0.5, help="vLLM's gpu_memory_utilization")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(words)


def main() -> None:
    args = parse_arguments()
    if args.layers:
        workloads.SHAPES[args.shape]["num_hidden_layers"] = args.layers
    results: dict[str, dict[str, float]] = {}
    for name in args.engines:
        result = results[name] = measure(name, args)
        first = results[args.engines[0]]
        result["time_per_token_ratio"] = first["tokens_per_second"] / result["tokens_per_second"]
        say(
            args,
            f"{name:10} {result['seconds']:6.2f} s  {result['tokens_per_second']:7,.0f} tokens/s  "
            f"mean length {result['mean_length']:4.0f}  {result['time_per_token_ratio']:5.2f} x the time per token  "
            f"first call {result['first_call_seconds']:.1f} s",
        )
    conclude(args, results=results)
    if unlike := [name for name, result in results.items() if not sampled_alike(first, result)]:
        sys.exit(f"Not comparable: {', '.join(unlike)} sampled other lengths than {args.engines[0]}.")


if __name__ == "__main__":
    main()
