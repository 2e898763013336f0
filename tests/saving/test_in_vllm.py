"""Checkpoints and exports in vLLM, with none of rlft's code in its process."""

import json
import os
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
import torch

from rlft.engines.vllm.settings import CPU_CACHE_BYTES
from tests.saving.shipped import ship
from tests.saving.trips import TOKENS, exported, load, logits, train
from tests.servers.helpers import Deployment
from tests.tiny import END, TEMPLATE, make_tokenizer

pytestmark = pytest.mark.vllm

SERVE = """
import json, sys, torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

settings, adapter, tokens, end = json.loads(sys.argv[1])
if adapter and not torch.cuda.is_available():  # experts that are ready for an adapter need Triton, even without one
    FusedMoEConfig.is_lora_enabled = property(lambda self: False, lambda self, value: None)
    settings["lora_target_modules"] = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
settings["enable_prefix_caching"] = False  # for Qwen3.5 it needs a layer of linear attention
llm = LLM(**settings)
lora = adapter and LoRARequest("trained", 1, adapter)
[scored] = llm.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=lora)
[chat] = llm.chat([{"role": "user", "content": "Q"}], SamplingParams(max_tokens=3, allowed_token_ids=[end]))
logprobs = [each[token].logprob for token, each in zip(tokens[1:], scored.prompt_logprobs[1:])]
print("RESULT", json.dumps([logprobs, chat.prompt_token_ids, chat.outputs[0].finish_reason]))
"""
ON_CPU = dict(kv_cache_memory_bytes=CPU_CACHE_BYTES // 4)
CPU_VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def served(model, adapter=None):
    """The log-probs of TOKENS, a chat's prompt, and why a reply of nothing but <end> ended."""
    settings = dict(
        model=str(model), dtype="bfloat16", max_model_len=512, enforce_eager=True, enable_lora=bool(adapter)
    )
    settings |= dict(gpu_memory_utilization=0.2, max_num_seqs=2) | ({} if torch.cuda.is_available() else ON_CPU)
    job = json.dumps([settings, adapter and str(adapter), TOKENS[0].tolist(), END])
    variables = os.environ | CPU_VARIABLES | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    done = subprocess.run([sys.executable, "-c", SERVE, job], capture_output=True, text=True, env=variables)
    assert "RESULT" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    logprobs, prompt, reason = json.loads(done.stdout.split("RESULT")[1].splitlines()[0])
    return torch.tensor(logprobs), prompt, reason


def gap(logprobs, logits):
    return (logprobs - logits.log_softmax(-1)[:-1].gather(1, TOKENS[0, 1:, None])[:, 0]).abs().mean().item()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("moe", "adapter"),
        ("qwen3.5-attention", "adapter"),
        ("qwen3.5-attention", "export"),
        ("gemma3", "export"),
        ("gpt-oss-mxfp4", "export"),
    ],
)
def test_vllm_serves_what_was_trained(tmp_path, name, form):
    base, plain = ship(tmp_path, name)
    (base / "chat_template.jinja").write_text(TEMPLATE.replace("</s>", "<end>"))
    checkpoint, trained = train(base, tmp_path, system="Be brief.", learning_rate=0.5)
    if form == "adapter":
        logprobs, _, _ = served(base, checkpoint)
    else:
        logprobs, prompt, reason = served(exported(checkpoint, tmp_path / "export"))
        assert (make_tokenizer().decode(prompt), reason) == ("<s>system: Be brief.<end>user: Q<end>assistant: ", "stop")
    assert 5 * gap(logprobs, trained) < gap(logprobs, logits(load(plain)))
    assert gap(logprobs, trained) < 0.05


def test_deploy_merges_a_qlora_adapter_into_the_weights_that_it_was_trained_on(tmp_path):
    base, _ = ship(tmp_path, "llama")
    checkpoint, trained = train(base, tmp_path, quant_method="bnb", learning_rate=0.5)
    with closing(Deployment(tmp_path / "log", "--adapters", checkpoint)) as server:
        request = {"model": base.name, "prompt": TOKENS[0].tolist(), "max_tokens": 1, "echo": True, "logprobs": 0}
        reply = httpx.post(f"{server.wait().url}/v1/completions", json=request, trust_env=False, timeout=120)
    logprobs = torch.tensor(reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1])
    assert gap(logprobs, trained) < 1e-3 < 1e-2 < gap(logprobs, logits(load(base, adapter=checkpoint)))
