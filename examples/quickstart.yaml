# Teach a small model to reply with bare JSON. Runs on two CPU cores, or on a GPU if there is one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/quickstart/sentences.jsonl
split_dataset_ratio: 0.25
external_plugins: examples/quickstart/rewards.py
reward_funcs: [bare_json, right_fields]

tuner_type: lora
lora_rank: 8
lora_alpha: 16
learning_rate: 5e-4
lr_scheduler_type: constant
beta: 0

num_generations: 8
per_device_train_batch_size: 16
max_completion_length: 24
temperature: 1.0
max_steps: 16

num_generations_eval: 2
logging_steps: 1
output_dir: output/quickstart
