# Self-distillation, small enough for a CPU: the teacher is the same model, with the answer in its prompt.
#   rlft rlhf examples/opsd.yaml
rlhf_type: gkd
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-135M-Instruct  # under LoRA, the base with the adapter off
lmbda: 1

dataset: examples/opsd.csv  # has a teacher_prompt column
split_dataset_ratio: 0.25
external_plugins: examples/custom_reward.py
reward_funcs: iso_date  # only measured
tuner_type: lora
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_completion_length: 24
learning_rate: 5e-4
max_steps: 20
