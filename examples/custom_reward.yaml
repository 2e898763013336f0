# Your own CSV and your own reward, small enough for a CPU. Paths are relative to the working directory.
#   rlft rlhf examples/custom_reward.yaml
dataset: examples/custom_reward.csv
split_dataset_ratio: 0.25
external_plugins: examples/custom_reward.py
reward_funcs: iso_date

model: HuggingFaceTB/SmolLM2-135M-Instruct
tuner_type: lora
num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 24
learning_rate: 5e-4
beta: 0
max_steps: 30
