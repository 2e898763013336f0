# GRPO (arXiv 2402.03300) on grade-school maths, on one GPU, sampled by the embedded engine.
#   rlft rlhf examples/gsm8k.yaml
model: Qwen/Qwen2.5-1.5B-Instruct
tuner_type: full
dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy

num_generations: 8
per_device_train_batch_size: 128  # 16 prompts a step; rlft splits them to fit in memory
max_completion_length: 512
beta: 0.04
learning_rate: 1e-6
warmup_ratio: 0.03
num_train_epochs: 1
save_steps: 100
