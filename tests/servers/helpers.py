"""What the tests of all engines share: a policy, large updates, and the trainer's view of a completion."""

import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import closing, suppress

import httpx
import torch

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.state import ModelWeights
from rlft.checkpoints.jobs import parse_job
from rlft.engines.engine import Sampling
from rlft.engines.factory import make_engine
from rlft.model.loading import find_device, load_model, load_tokenizer
from rlft.model.lora import make_trainable
from rlft.runtime.mesh import Mesh
from tests.engines import generate, make_request, sync
from tests.tiny import VOCAB, save_model

MAX_LENGTH = 400
DTYPE, ROUNDING = ("bfloat16", 0.1) if torch.cuda.is_available() else ("float32", 1e-4)
SAMPLING = Sampling(max_tokens=8, temperature=0.6, top_p=0.8, top_k=20)


def save_wide_model(folder, family="llama", **config):
    """vLLM's attention takes heads of 32 and more."""
    return save_model(folder, family, head_dim=64, hidden_size=256, initializer_range=0.05, **config)


def job(model_dir, **options):
    defaults = {"dataset": ["unused"], "reward_funcs": ["format"], "tuner_type": "full", "use_vllm": True}
    return parse_job(RLHFArguments, defaults | {"model": model_dir, "torch_dtype": DTYPE} | options)


def policy_and_engine(model_dir, **options):
    eager = {} if "vllm_server_base_url" in options else {"vllm_enforce_eager": True}
    args = job(model_dir, **eager | options)
    model = make_trainable(load_model(args.model, find_device()), args.tuner, seed=0)
    return model, make_engine(args, ModelWeights(model), load_tokenizer(args.model), MAX_LENGTH, Mesh())


def requests(lengths=(300, 5), group=2):
    """The long prompt fills two blocks of vLLM's prefix cache on a CPU, and is the same on every call."""
    prompts = [tuple(random.Random(length).choices(range(4, VOCAB), k=length)) for length in lengths]
    return [make_request(prompt, 2**62 + 100 * i + j) for i, prompt in enumerate(prompts) for j in range(group)]


@torch.no_grad()
def update(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.03)


@torch.no_grad()
def logprobs(model, request, completion, temperature):
    """[completion, vocabulary]"""
    logits = (
        model(torch.tensor([[*request.prefix.token_ids, *completion.token_ids]], device=model.device)).logits[0].cpu()
    )
    return (logits[len(request.prefix.token_ids) - 1 : -1].float() / (temperature or 1)).log_softmax(-1)


def gap(model, engine, sampling=SAMPLING, batch=None):
    """The mean difference between the engine's log-probs and the model's own."""
    batch, differences = requests() if batch is None else batch, [torch.zeros(0)]
    for request, completion in zip(batch, generate(engine, batch, sampling), strict=True):
        own = logprobs(model, request, completion, sampling.temperature)
        differences.append(own[range(len(own)), completion.token_ids] - torch.tensor(completion.logprobs))
    return torch.cat(differences).abs().mean().item()


def assert_follows_updates(model, engine):
    for _ in range(3):
        update(model)
        sync(engine)
        assert gap(model, engine) < ROUNDING
    update(model)
    assert gap(model, engine) > 0.2  # so the check above can tell


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        return listener.getsockname()[1]


class Deployment:
    """A real `rlft deploy`, in a process group of its own."""

    def __init__(self, log, *flags, port=None, python=sys.executable, certificate=None):
        self.port, self.log = port or free_port(), log
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        self.trust = ssl.create_default_context(cafile=certificate)
        flags += ("--ssl_certfile", certificate, "--ssl_keyfile", f"{certificate}.key") if certificate else ()
        command = [python, "-m", "rlft_cli", "deploy", "--port", str(self.port), *map(str, flags)]
        with log.open("w") as output:
            environment = os.environ | {"VLLM_LOGGING_LEVEL": "INFO"}
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, start_new_session=True
            )

    def wait(self, seconds=400):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False, verify=self.trust).is_success:
                    return self
            time.sleep(0.5)
        raise AssertionError(f"The server did not start:\n{self.log.read_text()[-5000:]}")

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
