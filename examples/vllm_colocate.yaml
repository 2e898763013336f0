# vLLM inside the training process, on the same GPU.
#   rlft rlhf examples/vllm_colocate.yaml
use_vllm: true
vllm_mode: colocate
sleep_level: 1  # vLLM hands its memory back during the update

model: Qwen/Qwen2.5-1.5B-Instruct
tuner_type: full
learning_rate: 1e-6
per_device_train_batch_size: 128

dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy
num_generations: 8
max_completion_length: 512
num_train_epochs: 1
save_steps: 100
