# GSPO (arXiv 2507.18071): one importance ratio for each completion, clipped tightly.
#   rlft rlhf examples/gspo.yaml
loss_type: grpo
importance_sampling_level: sequence
epsilon: 3e-4
epsilon_high: 4e-4
beta: 0
steps_per_generation: 4  # the ratio only leaves 1 when a rollout feeds several steps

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
