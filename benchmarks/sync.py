"""Train with each engine set-up, changing the weights a lot between steps. Report the log-prob gap and the sync time.

python -m benchmarks.sync [--setups sleep0 vllm-server ...] [--shape 1.5b] [--lmdeploy_python PYTHON] [--json]
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks import workloads
from benchmarks.output import conclude, make_parser, say
from benchmarks.trainers import Case, Meter, isolated, model_folder
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.pipelines.prepare import prepare
from rlft.pipelines.rlhf import open_trainer
from rlft.trainer.loop import Trainer
from tests.servers.helpers import Deployment

# A server shares the GPU with its trainer here, so its cache is kept small.
SMALL_VLLM = ["--vllm_max_model_len", "2048", "--vllm_gpu_memory_utilization", "0.05", "--vllm_max_num_seqs", "64"]
SMALL_VLLM += ["--vllm_engine_kwargs", json.dumps({"kv_cache_memory_bytes": 2**30})]
SMALL_LMDEPLOY = ["--infer_backend", "lmdeploy", "--lmdeploy_cache_max_entry_count", "0.02"]
SETUPS: dict[str, tuple[dict, list[str] | None]] = {
    "sleep0": ({}, None),
    "sleep1": ({"sleep_level": 1}, None),
    "sleep2": ({"sleep_level": 2}, None),
    "sleep2-offload": ({"sleep_level": 2, "offload_model": True, "offload_optimizer": True}, None),
    "lora-merged": ({"tuner_type": "lora"}, None),
    "lora-adapter": ({"tuner_type": "lora", "vllm_enable_lora": True}, None),
    "vllm-server": ({}, SMALL_VLLM),
    "lmdeploy-server": ({"use_vllm": False, "use_lmdeploy": True}, SMALL_LMDEPLOY),
}
STEPS, REPEATS, COMPLETION = 3, 5, 32


@contextmanager
def start(name: str, shape: str, model: str, lmdeploy_python: str) -> Iterator[Trainer]:
    options, flags = SETUPS[name]
    case = Case(shape, prompts=4, steps=STEPS)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in case.texts()))
        job = dict(
            model=model, dataset=str(folder / "prompts.jsonl"), reward_funcs=[Meter(case)], output_dir=str(folder)
        )
        job |= dict(per_device_train_batch_size=case.prompts * case.group, max_completion_length=COMPLETION, beta=0)
        job |= dict(tuner_type="full", use_vllm=True, temperature=0.7, top_p=0.9, max_steps=STEPS, logging_steps=1)
        if flags:
            python = lmdeploy_python if "lmdeploy" in flags else sys.executable
            server = stack.enter_context(closing(Deployment(folder / "log", "--model", model, *flags, python=python)))
            job["vllm_server_port"] = [server.wait().port]
        yield stack.enter_context(open_trainer(stack.enter_context(prepare(parse_job(RLHFArguments, job | options)))))


@torch.no_grad()
def shake(trainer: Trainer) -> float:
    """Add noise to the trained weights. Returns the gap that an engine would show if it missed this."""
    model = trainer.backend.policies["policy"].model
    tokens = torch.randint(model.config.vocab_size, (1, 64), device=model.device)

    def logprobs() -> torch.Tensor:
        return model(tokens).logits.float().log_softmax(-1)

    before = logprobs()
    for parameter, master in zip(trainer.backend.optimizer.parameters, trainer.backend.optimizer.masters, strict=True):
        parameter.copy_(master.add_(torch.randn_like(master), alpha=0.004))
    return (logprobs() - before).abs().mean().item()


def seconds(work: Callable[[], object]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def measure(trainer: Trainer) -> dict[str, float]:
    missed = []
    for _ in range(STEPS):
        missed.append(shake(trainer))
        trainer.train_step()
    log = map(json.loads, (trainer.run.reporter.folder / "logging.jsonl").read_text().splitlines())
    engine, loads = trainer.source.collector.engine, []
    if load := getattr(engine, "_load", None):  # a sleeping engine loads as it wakes
        engine._load = lambda: loads.append(seconds(load))

    def turn() -> None:
        engine.publish(engine.version + 1)
        engine.finish([])

    turns = [seconds(turn) for _ in range(REPEATS)]
    gap = max(line["rollout/logprob_gap"] for line in log)
    return {"gap": gap, "gap_if_missed": fmean(missed), "sync": median(loads or turns), "turn": median(turns)}


def run(*settings: str) -> dict[str, float]:
    with start(*settings) as trainer:
        return measure(trainer)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--shape", choices=workloads.SHAPES, default="1.5b")
    parser.add_argument("--lmdeploy_python", default=".venv-lmdeploy/bin/python")
    args, results = parser.parse_args(), {}
    with model_folder(args.shape) as model:
        for name in args.setups:
            result = results[name] = isolated(run, name, args.shape, model, args.lmdeploy_python)
            say(
                args,
                f"{name:16} worst gap {result['gap']:.3f} (target 0.05; {result['gap_if_missed']:.2f} if stale)   "
                f"sync {result['sync']:.3f} s (target {1 if SETUPS[name][1] else 0.1})   "
                f"with waking, sleeping and offloading {result['turn']:.3f} s",
            )
    conclude(args, results=results)


if __name__ == "__main__":
    main()
