"""Loading, LoRA and packing, and `Policy`, through which the trainer sees a model."""
