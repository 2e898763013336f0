"""The training loop and its parts. Start with `Trainer.train_step` in loop.py."""
