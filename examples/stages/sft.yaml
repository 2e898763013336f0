# Imitate written replies, as a start for GRPO. Small enough for a CPU.
#   rlft sft examples/stages/sft.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/stages/pairs.jsonl
split_dataset_ratio: 0.25

tuner_type: lora
learning_rate: 5e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
gradient_checkpointing: false
num_train_epochs: 2
output_dir: output/sft
