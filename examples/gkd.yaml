# GKD (arXiv 2306.13649): a small model matches a larger one's whole next-token distribution.
#   rlft rlhf examples/gkd.yaml
rlhf_type: gkd
teacher_model: Qwen/Qwen2.5-7B-Instruct
beta: 0.5  # from 0, the forward KL, to 1, the reverse KL
lmbda: 0.75  # the student samples three batches in four; the fourth takes the dataset's replies
sft_alpha: 0.1

model: Qwen/Qwen2.5-0.5B-Instruct
tuner_type: full
dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
reward_funcs: accuracy  # only measured
per_device_train_batch_size: 64
gradient_accumulation_steps: 1
max_completion_length: 512
num_train_epochs: 1
save_steps: 50
