# Learn from replies that are each labelled good or bad. Small enough for a CPU.
#   rlft rlhf examples/stages/kto.yaml
rlhf_type: kto
beta: 0.1

model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/stages/labelled.jsonl
split_dataset_ratio: 0.25

tuner_type: lora
learning_rate: 1e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
gradient_checkpointing: false
num_train_epochs: 2
output_dir: output/kto
