"""Train the quick start with rlft and with TRL over several seeds: reward against steps and against seconds.

python -m benchmarks.learning [--seeds 1 2 3] [--steps 12] [--dtype bfloat16] [--chart FILE] [--json]
"""

import json
import runpy
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.output import conclude, hardware, make_parser, say
from benchmarks.trainers import isolated
from rlft.arguments.rlhf import RLHFArguments
from rlft_cli.app import read_job

Curve = dict[str, list[float]]  # each step's mean reward, and its seconds


def recipe(seed: int, steps: int, folder: str, dtype: str | None) -> RLHFArguments:
    flags = f"--seed {seed} --data_seed {seed} --max_steps {steps} --split_dataset_ratio 0 --output_dir {folder}"
    return read_job("rlhf", ["examples/quickstart.yaml", *flags.split(), *(["--torch_dtype", dtype] if dtype else [])])


def rlft_curve(args: RLHFArguments) -> Curve:
    from rlft.pipelines.rlhf import run

    log = [json.loads(line) for line in (run(args).folder / "logging.jsonl").read_text().splitlines()]
    return {"reward": [line["reward"] for line in log], "seconds": [line["step_time"] for line in log]}


def trl_curve(args: RLHFArguments) -> Curve:
    """The same algorithm and settings, without activation checkpointing."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback, set_seed
    from trl import GRPOConfig, GRPOTrainer

    rows = [json.loads(line) for line in Path(args.data.dataset[0]).read_text().splitlines()]
    plugin, optimization = runpy.run_path(args.reward.external_plugins[0]), args.optimization
    marks, gpu = [], torch.cuda.is_available()

    def reward(completions: list, **columns: list) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        return [*map(sum, zip(*(plugin[name](texts, **columns) for name in args.reward.reward_funcs), strict=True))]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    shared = "per_device_train_batch_size max_steps learning_rate lr_scheduler_type weight_decay adam_beta2 seed"
    dtype = args.model.torch_dtype or ("bfloat16" if gpu else "float32")
    config = GRPOConfig(
        args.output.output_dir,
        **{name: getattr(optimization, name) for name in shared.split()},
        **dict(num_generations=args.grpo.num_generations, loss_type=args.objective.loss_type, beta=args.objective.beta),
        **dict(temperature=args.sampling.temperature, max_completion_length=args.sampling.max_completion_length),
        **dict(model_init_kwargs={"dtype": dtype}, bf16=dtype == "bfloat16", use_cpu=not gpu),
        **dict(gradient_checkpointing=False, logging_steps=1, report_to="none", save_strategy="no", disable_tqdm=True),
    )
    set_seed(optimization.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)
    trainer = GRPOTrainer(
        args.model.model,
        reward,
        config,
        Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]),
        callbacks=[Clock()],
        peft_config=LoraConfig(r=args.tuner.lora_rank, lora_alpha=args.tuner.lora_alpha, target_modules="all-linear"),
    )
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    return {"reward": rewards, "seconds": torch.tensor(marks, dtype=torch.float64).diff().tolist()}


def draw(curves: dict[str, list[Curve]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (by_step, by_time) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for (name, runs), colour in zip(curves.items(), ("tab:blue", "tab:orange"), strict=True):
        rewards, seconds = (torch.tensor([run[key] for run in runs]) for key in ("reward", "seconds"))
        steps = torch.arange(1.0, rewards.shape[1] + 1).expand_as(rewards)
        for axes, places in ((by_step, steps), (by_time, seconds.cumsum(1))):
            axes.plot(places.T, rewards.T, color=colour, alpha=0.25, linewidth=1)
            axes.plot(places.mean(0), rewards.mean(0), color=colour, linewidth=2, label=name)
    by_step.set(xlabel="step", ylabel="training reward (of 2)")
    by_step.xaxis.get_major_locator().set_params(integer=True)
    by_time.set(xlabel=f"seconds on {hardware()}")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dtype", help="the precision of both trainers")
    parser.add_argument("--chart", help="write a PNG here")
    args = parser.parse_args()
    curves: dict[str, list[Curve]] = {"rlft": [], "TRL": []}
    for seed in args.seeds:
        for name, curve in (("rlft", rlft_curve), ("TRL", trl_curve)):
            with tempfile.TemporaryDirectory() as folder:
                curves[name].append(isolated(curve, recipe(seed, args.steps, folder, args.dtype)))
    seconds = {name: fmean(s for run in runs for s in run["seconds"][1:]) for name, runs in curves.items()}
    for name, runs in curves.items():
        final = fmean(reward for run in runs for reward in run["reward"][-4:])
        ratio = seconds[name] / seconds["rlft"]
        line = f"{name:5} {seconds[name]:.2f} s a step ({ratio:.2f} x)   final reward {final:.2f}"
        say(args, line)
    if args.chart:
        draw(curves, args.chart)
    conclude(args, ratio=seconds["TRL"] / seconds["rlft"], curves=curves)


if __name__ == "__main__":
    main()
