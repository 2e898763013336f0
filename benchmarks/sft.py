"""Time SFT on rows of uneven length: rlft at its defaults beside TRL's tuned SFTTrainer, padded and with packing.

python -m benchmarks.sft [--shape 1.5b] [--workload math] [--lora] [--json]
"""

import json
import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.output import conclude, make_parser, say
from benchmarks.trainers import LORA, Case, Meter, isolated, model_folder, trl_clock

TARGET = 1.5  # times padded TRL
PACKED_LENGTH = 4096


def rows_of(case: Case) -> list[tuple[list[int], list[int]]]:
    """No two rows share a prompt."""
    return [(prompt, reply) for step in range(case.steps) for prompt, (reply,) in case.groups(step)]


def time_rlft(case: Case, model: str) -> dict[str, float]:
    from rlft.arguments.offline import SFTArguments
    from rlft.checkpoints.jobs import parse_job
    from rlft.pipelines.offline import prepare_offline
    from rlft.pipelines.sft import open_trainer

    meter, rows = Meter(case), rows_of(case)
    texts = [
        {"prompt": workloads.to_text(prompt), "completion": workloads.to_text(reply[:-1])} for prompt, reply in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
        options = dict(model=model, dataset=f"{folder}/rows.jsonl", output_dir=folder, dataset_shuffle=False)
        options |= dict(per_device_train_batch_size=case.prompts, tuner_type="lora" if case.lora else "full")
        with open_trainer(job := prepare_offline(parse_job(SFTArguments, options))) as trainer:
            for _ in range(case.steps):
                trainer.train_step()
                meter.mark()
    return speed(meter, sum(len(job.rows[i][0]["input_ids"]) for i in range(case.prompts, len(rows))))


def time_trl(case: Case, model: str, packing: bool) -> dict[str, float]:
    """Tuned: bf16 weights, Liger's layers and loss, no activation checkpointing and no cuDNN attention."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    gpu, meter, rows = torch.cuda.is_available(), Meter(case), rows_of(case)
    torch.backends.cuda.enable_cudnn_sdp(False)
    data = [{"input_ids": p + reply, "completion_mask": [0] * len(p) + [1] * len(reply)} for p, reply in rows]
    batch, accumulation = case.trl_batch, case.prompts // case.trl_batch
    loading = {"dtype": "bfloat16" if gpu else "float32"}
    if packing:  # about as many tokens in a step as without it
        batch = 4 if gpu else 1
        accumulation = max(1, sum(len(row["input_ids"]) for row in data) // case.steps // (batch * PACKED_LENGTH))
        loading |= {"attn_implementation": register_varlen()} if gpu else {}
    settings = dict(per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, max_steps=case.steps)
    settings |= dict(
        packing=packing,
        padding_free=packing and gpu,
        max_length=PACKED_LENGTH,
        completion_only_loss=True,
        model_init_kwargs=loading,
    )
    settings |= dict(gradient_checkpointing=False, use_liger_kernel=gpu, bf16=gpu, use_cpu=not gpu)
    settings |= dict(report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = SFTTrainer(
            model,
            SFTConfig(folder, train_sampling_strategy="sequential", **settings),
            train_dataset=Dataset.from_list(data),
            callbacks=[trl_clock(meter)],
            peft_config=LoraConfig(**LORA) if case.lora else None,
        )
        trainer.train()
    lengths, per_step = [len(ids) for ids in trainer.train_dataset["input_ids"]], batch * accumulation
    return speed(meter, sum(islice(cycle(lengths), per_step, per_step * case.steps)))


def register_varlen() -> str:
    """Packing needs FlashAttention. This is torch's own FlashAttention 2, which takes no download or compiler."""
    from torch.nn.attention.varlen import varlen_attn
    from transformers import AttentionInterface

    from rlft.model.attention import _GROUPED_HEADS

    def attend(_: object, *states: torch.Tensor, scaling: float, **batch: object) -> tuple:
        query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in states[:3])
        layout = (batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
        output = varlen_attn(query, key, value, *layout, scale=scaling, window_size=(-1, 0), **_GROUPED_HEADS)
        return output.unflatten(0, (len(states[0]), -1)), None

    AttentionInterface.register("torch_varlen", attend)
    return "torch_varlen"


def speed(meter: Meter, tokens: int) -> dict[str, float]:
    """Of the steps after the first."""
    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0.0
    return {"tokens_per_second": tokens / (meter.marks[-1] - meter.marks[1]), "peak_gib": peak}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--shape", choices=workloads.SHAPES, default="1.5b")
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="math")
    parser.add_argument("--rows", type=int, default=128, help="in a step")
    parser.add_argument("--trl_batch", type=int, nargs="+", default=[16], help="micro-batch sizes to try")
    parser.add_argument("--lora", action="store_true")
    args = parser.parse_args()
    case, results = Case(args.shape, args.workload, prompts=args.rows, group=1, lora=args.lora), {}
    with model_folder(args.shape) as folder:
        runs = {"rlft": (time_rlft, case, folder)}
        runs |= {
            f"TRL, {size} rows": (time_trl, replace(case, trl_batch=size), folder, False) for size in args.trl_batch
        }
        for name, run in (runs | {"TRL, packing": (time_trl, case, folder, True)}).items():
            result = results[name] = isolated(*run)
            result["ratio"] = results["rlft"]["tokens_per_second"] / result["tokens_per_second"]
            line = f"{result['tokens_per_second']:9,.0f} tokens/s  {result['peak_gib']:5.1f} GiB"
            say(args, f"{name:14} {line}  rlft is {result['ratio']:.2f} x")
    conclude(args, target=TARGET, results=results)


if __name__ == "__main__":
    main()
