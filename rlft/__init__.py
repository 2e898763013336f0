"""Fine-tune language models with GRPO."""
