# LoRA on one 24 GB card. The KL reference is the same weights with the adapter off, so it takes no memory.
#   rlft rlhf examples/lora_24gb.yaml
model: Qwen/Qwen2.5-3B-Instruct
torch_dtype: bfloat16
tuner_type: lora
lora_rank: 16
lora_alpha: 32
learning_rate: 2e-5
per_device_train_batch_size: 64

dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy
num_generations: 8
max_completion_length: 512
num_train_epochs: 1
save_steps: 100
