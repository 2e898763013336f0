"""Pin runs of the rlft that is on the path: `python write.py NAME ...`, in this folder. Never write one again.

Each run keeps its logs and its middle checkpoint, and NAME.safetensors holds the state at its end.
"""

import json
import shutil
import sys
from pathlib import Path

import rlft
from tests.tiny import save_model

TINY = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
SHARED = dict(
    model="model", dataset="rows.jsonl", torch_dtype="float32", add_version=False, report_to="none", logging_steps=1,
    max_steps=6, save_steps=3, adam_epsilon=1.0, learning_rate=0.1, gradient_accumulation_steps=1, tuner_type="full",
)  # fmt: skip
SAMPLED = dict(per_device_train_batch_size=4, max_completion_length=4, steps_per_generation=2)
GRPO = SAMPLED | dict(num_generations=4, num_iterations=2, teacher_kl_coef=0)
GRPO |= dict(reward_funcs="tests.trainer.runs.checksum", reward_workers=0)
LORA = dict(tuner_type="lora", lora_rank=2)
# Step 3 is inside a rollout. For written replies it is inside an epoch, whose last step is short.
RUNS = {
    "grpo-lora": GRPO | LORA | dict(sync_ref_model=True, ref_model_sync_steps=2),
    "grpo-full": GRPO,
    "gkd": SAMPLED | LORA | dict(rlhf_type="gkd", teacher_model="model", lmbda=0.5, sft_alpha=0.1),
    "sft-lora": LORA | dict(per_device_train_batch_size=3),
    "sft-full": dict(per_device_train_batch_size=3),
    "dpo": LORA | dict(rlhf_type="dpo", per_device_train_batch_size=3),
    "format-2": GRPO | LORA,
}

if not Path("model").exists():
    save_model("model", **TINY, head_dim=4, tie_word_embeddings=True)
    rows = [
        dict(query=f"q{i}", response="y" * (1 + i % 3) + str(i), rejected_response="no", teacher_prompt=f"hint {i}")
        for i in range(11)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

for name in sys.argv[1:]:
    train = rlft.sft if name.startswith("sft") else rlft.rlhf
    last = train(**SHARED | RUNS[name], output_dir=name).checkpoint
    (last / "state" / "tensors.safetensors").rename(f"{name}.safetensors")
    shutil.rmtree(last)
    for path in Path(name).rglob("*"):
        if path.is_symlink() or path.name in ("README.md", ".lock"):
            path.unlink()
        elif path.suffix == ".json":
            path.write_text(path.read_text().replace(str(Path.cwd()), "/pinned"))
