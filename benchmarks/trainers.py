"""Run rlft or tuned TRL on one case, each in a process of its own: TRL's Liger patches last for the process."""

import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import workloads

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or importing Liger would start CUDA, which cannot be forked
PRELOADED = ["rlft.pipelines.rlhf", "trl.trainer.grpo_trainer", "liger_kernel.transformers"]
LORA = dict(r=8, lora_alpha=32, target_modules="all-linear")


@dataclass(frozen=True)
class Case:
    shape: str = "1.5b"
    workload: str = "math"
    prompts: int = workloads.PROMPTS
    group: int = workloads.GROUP
    flat_share: float = 0.0  # of the groups, whose rewards are all equal
    lora: bool = False
    beta: float = 0.0
    memory_gib: float | None = None
    steps: int = 4  # the first is not timed
    trl_batch: int = 16
    trl: dict = field(default_factory=dict)  # more of GRPOConfig
    rlft: dict = field(default_factory=dict)

    @property
    def max_completion(self) -> int:
        return workloads.WORKLOADS[self.workload].max_completion

    def groups(self, step: int) -> list[tuple[list[int], list[list[int]]]]:
        return workloads.make_groups(self.workload, step, self.shape, self.prompts, self.group)

    def texts(self) -> list[dict[str, str]]:
        return [
            {"prompt": workloads.to_text(prompt)} for step in range(self.steps + 1) for prompt, _ in self.groups(step)
        ]


class Meter:
    """A random reward that also counts tokens, and a clock for the ends of steps."""

    __name__ = "random"

    def __init__(self, case: Case) -> None:
        self.case, self.marks, self.lengths, self.rng = case, [time.perf_counter()], [], random.Random(0)
        if case.memory_gib:
            torch.cuda.set_per_process_memory_fraction(case.memory_gib * 2**30 / torch.cuda.mem_get_info()[1])

    def __call__(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        step, groups = len(self.lengths), len(completion_ids) // self.case.group
        self.lengths.append([len(ids) for ids in completion_ids])
        # Spread the flat groups evenly, so that their share over the run is the stated one.
        flats = [int(place * self.case.flat_share) for place in range(step * groups, (step + 1) * groups + 1)]
        flat = [
            flats[index // self.case.group + 1] > flats[index // self.case.group]
            for index in range(len(completion_ids))
        ]
        return [0.0 if is_flat else self.rng.random() for is_flat in flat]

    def mark(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def result(self) -> dict[str, float]:
        return {
            "seconds": (self.marks[-1] - self.marks[1]) / (len(self.marks) - 2),
            "first_step_seconds": self.marks[1] - self.marks[0],
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0.0,
            "mean_length": fmean(length for step in self.lengths[1:] for length in step),
        }


def replay(engine: object, case: Case) -> None:
    """Have the engine return the case's fixed completions, so that only the update is timed."""
    from rlft.engines.engine import Completion

    steps = [[ids for _, group in case.groups(step) for ids in group] for step in range(case.steps)]
    rollouts = iter([[Completion(ids, [-12.0] * len(ids), "stop") for ids in step] for step in steps])
    engine.awake, engine.step = nullcontext, lambda requests: zip(requests, next(rollouts), strict=True)


def time_rlft(case: Case, model: str, sample: bool) -> dict[str, float]:
    """rlft at its defaults, but for what the case defines."""
    from rlft.arguments.rlhf import RLHFArguments
    from rlft.checkpoints.jobs import parse_job
    from rlft.pipelines.prepare import prepare
    from rlft.pipelines.rlhf import open_trainer

    meter = Meter(case)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in case.texts()))
        options = dict(
            model=model,
            dataset=f"{folder}/prompts.jsonl",
            dataset_shuffle=False,
            reward_funcs=[meter],
            output_dir=folder,
            tuner_type="lora" if case.lora else "full",
            per_device_train_batch_size=case.prompts * case.group,
            num_generations=case.group,
            max_completion_length=case.max_completion,
            max_steps=case.steps,
            **dict(loss_type="dapo", beta=case.beta, temperature=1.0, learning_rate=1e-6),  # TRL's defaults
            **({} if sample else {"max_logprob_gap": 100}),  # the fixed completions have no true log-probs
        )
        with prepare(parse_job(RLHFArguments, options | case.rlft)) as job, open_trainer(job) as trainer:
            if not sample:
                replay(trainer.source.collector.engine, case)
            for step in range(case.steps):
                trainer.train_step()
                if step in (0, case.steps - 1):  # so that as many whole rollouts are timed as updates
                    trainer.source.settle()
                meter.mark()
        last = json.loads((trainer.run.reporter.folder / "logging.jsonl").read_text().splitlines()[-1])
    return meter.result() | {name: last[name] for name in last if name.startswith(("time/", "rollout/", "loss"))}


def trl_options(case: Case) -> dict:
    """Tuned: Liger's layers, no activation checkpointing and no cuDNN attention."""
    gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)
    return dict(
        per_device_train_batch_size=case.trl_batch,
        gradient_accumulation_steps=case.prompts * case.group // case.trl_batch,
        max_completion_length=case.max_completion,
        max_steps=case.steps,
        beta=case.beta,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "bfloat16" if gpu else "float32"},
        **dict(gradient_checkpointing=False, use_liger_kernel=gpu, bf16=gpu, use_cpu=not gpu),
        **dict(report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True),
    )


def trl_clock(meter: Meter) -> object:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            meter.mark()

    return Clock()


def time_trl(case: Case, model: str, sample: bool) -> dict[str, float]:
    """With `trl_options`, and colocated vLLM to sample."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    meter, options = Meter(case), trl_options(case) | {"num_generations": case.group}
    steps = [[(prompt, ids) for prompt, group in case.groups(step) for ids in group] for step in range(case.steps)]

    def fixed(prompts: list, trainer: GRPOTrainer) -> dict:
        prompt_ids, completion_ids = map(list, zip(*steps[trainer.state.global_step], strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    if sample:
        options["generation_kwargs"] = {"stop_token_ids": workloads.stop_token_ids(case.workload, case.shape)}
        length = workloads.WORKLOADS[case.workload].longest_prompt + case.max_completion
        options |= dict(use_vllm=True, vllm_mode="colocate", vllm_max_model_length=length)
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model,
            meter,
            GRPOConfig(folder, **options | case.trl),
            Dataset.from_list(case.texts()),
            callbacks=[trl_clock(meter)],
            peft_config=LoraConfig(**LORA) if case.lora else None,
            rollout_func=None if sample else fixed,
        ).train()
    return meter.result()


def isolated(function: Callable, *arguments: object) -> object:
    """Call `function` in a new process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def save_model(shape: str, workload: str, folder: str) -> None:
    model = workloads.make_model(shape, "cuda" if torch.cuda.is_available() else "cpu")
    model.generation_config.eos_token_id = workloads.stop_token_ids(workload, shape)
    model.save_pretrained(folder)
    workloads.make_tokenizer(shape).save_pretrained(folder)


@contextmanager
def model_folder(shape: str, workload: str = "math") -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        isolated(save_model, shape, workload, folder)
        yield folder
