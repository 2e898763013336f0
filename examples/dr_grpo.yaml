# Dr. GRPO (arXiv 2503.20783): no division by a completion's length or by its group's spread.
#   rlft rlhf examples/dr_grpo.yaml
loss_type: dr_grpo
scale_rewards: none
beta: 0

model: Qwen/Qwen2.5-1.5B-Instruct
tuner_type: full
dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy
num_generations: 8
per_device_train_batch_size: 128
max_completion_length: 512
temperature: 1.0
learning_rate: 1e-6
lr_scheduler_type: constant
num_train_epochs: 1
save_steps: 100
