"""What the fork server imports, once for all the processes that tests start. They run on the CPU."""

import os
from importlib import import_module

os.environ["CUDA_VISIBLE_DEVICES"] = ""
for name in ("rlft.pipelines.rlhf", "rlft.engines.embedded", "rlft_cli.app", "torch._dynamo", "pytest"):
    import_module(name)
for family in ("llama", "qwen2", "qwen3_moe", "lfm2"):
    import_module(f"transformers.models.{family}.modeling_{family}")
peft = import_module("peft")
peft.get_peft_model(import_module("tests.tiny").make_model(), peft.LoraConfig())  # it imports more on first use
