# Four GPUs on one machine, each with a copy of the model. A step has 4 x 32 completions.
#   rlft rlhf examples/multi_gpu.yaml
ENV:
  NPROC_PER_NODE: 4  # a value in the shell wins over this one

model: Qwen/Qwen2.5-1.5B-Instruct
tuner_type: full
learning_rate: 1e-6
per_device_train_batch_size: 32
# fsdp: true  # for a model whose optimizer does not fit on one GPU

dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy
num_generations: 8
max_completion_length: 512
num_train_epochs: 1
save_steps: 100
save_total_limit: 2
