# Teach a model to use a calculator for products that it cannot do in its head.
#   rlft rlhf examples/calculator.yaml
model: Qwen/Qwen3-0.6B
enable_thinking: false
dataset: examples/calculator/products.csv
split_dataset_ratio: 0.25
external_plugins: examples/calculator/plugin.py
reward_funcs: final_number

tools: calculator
max_turns: 3
max_completion_length: 64  # of each reply
max_length: 896  # a whole trajectory then has at most 896 + 64 tokens

tuner_type: lora
learning_rate: 1e-4
beta: 0
temperature: 1.0
num_generations: 8
per_device_train_batch_size: 32
max_steps: 30
num_generations_eval: 2
logging_steps: 1
