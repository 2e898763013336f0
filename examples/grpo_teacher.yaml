# GRPO with a teacher: each token's advantage also gets the teacher's log-prob minus the policy's.
#   rlft rlhf examples/grpo_teacher.yaml
teacher_model: Qwen/Qwen2.5-7B-Instruct
teacher_kl_coef: 1.0
beta: 0

model: Qwen/Qwen2.5-0.5B-Instruct
tuner_type: full
dataset: openai/gsm8k:main
val_dataset: openai/gsm8k:main#256  # from the test split
system: Reason step by step, then give the final answer in \boxed{}.
reward_funcs: accuracy  # optional with a teacher
num_generations: 8
per_device_train_batch_size: 128
max_completion_length: 512
temperature: 1.0
learning_rate: 1e-6
lr_scheduler_type: constant
num_train_epochs: 1
save_steps: 100
