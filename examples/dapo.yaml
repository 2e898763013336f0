# DAPO (arXiv 2503.14476): every token counts the same, the upper clip is wider, groups without reward spread
# are replaced, and long completions are discouraged.
#   rlft rlhf examples/dapo.yaml
loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
beta: 0
dynamic_sample: true
overlong_filter: true
reward_funcs: [accuracy, soft_overlong]
soft_cache_length: 128
steps_per_generation: 4  # clipping only acts when a rollout feeds several steps

model: Qwen/Qwen2.5-1.5B-Instruct
tuner_type: full
dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
num_generations: 8
per_device_train_batch_size: 128
max_completion_length: 512
temperature: 1.0
learning_rate: 1e-6
lr_scheduler_type: constant
num_train_epochs: 1
save_steps: 100
