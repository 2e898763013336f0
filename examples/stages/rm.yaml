# Train a reward model, which GRPO takes as --reward_model. Small enough for a CPU.
#   rlft rlhf examples/stages/rm.yaml
rlhf_type: rm
center_rewards_coefficient: 0.01

model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/stages/pairs.jsonl
split_dataset_ratio: 0.25

tuner_type: lora
learning_rate: 2e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
gradient_checkpointing: false
num_train_epochs: 2
output_dir: output/rm
