"""The default back end: transformers' own modules, under DDP or FSDP2."""
