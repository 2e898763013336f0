# LMDeploy as the server. `make lmdeploy` sets up the environment that it needs.
#   CUDA_VISIBLE_DEVICES=1 .venv-lmdeploy/bin/rlft deploy --infer_backend lmdeploy --model Qwen/Qwen2.5-1.5B-Instruct
#   CUDA_VISIBLE_DEVICES=0 rlft rlhf examples/lmdeploy.yaml
use_lmdeploy: true
vllm_server_host: 127.0.0.1
vllm_server_port: 8000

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
