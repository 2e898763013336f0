# vLLM as a server on a GPU of its own. The trainer sends it the new weights after each step.
#   CUDA_VISIBLE_DEVICES=1 rlft deploy --model Qwen/Qwen2.5-1.5B-Instruct
#   CUDA_VISIBLE_DEVICES=0 rlft rlhf examples/vllm_server.yaml
use_vllm: true
vllm_mode: server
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
