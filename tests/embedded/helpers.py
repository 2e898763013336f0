import random
from dataclasses import replace

import torch
from peft import LoraConfig, get_peft_model

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.generation import Generation, advance, complete
from rlft.engines.embedded.paged.graphs import Recorder
from rlft.engines.embedded.paged.own_layers import CacheLayout, OwnLayers
from rlft.engines.embedded.paged.primitives import PLAIN
from rlft.engines.embedded.paged.runner import Runner
from rlft.engines.embedded.paged.scheduler import Scheduler
from rlft.engines.engine import Sampling
from tests.engines import make_request, under
from tests.tiny import VOCAB

LONGROPE = dict(rope_type="longrope", rope_theta=100.0, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
SMALL_PAGES = replace(PLAIN, page_tokens=4)
STOPS = tuple(range(10, 40))  # about one token in nine, so that lengths are uneven


def make_requests(lengths=(3, 13, 1), group=3, seed=0):
    rng = random.Random(seed)
    prompts = [tuple(rng.choices(range(VOCAB), k=length)) for length in lengths]
    return [make_request(prompt, rng.getrandbits(63)) for prompt in prompts for _ in range(group)]


def with_lora(model, **options):
    """An adapter that already changes the model."""
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})
    return get_peft_model(model, config).eval()


def uneven(model):
    """Fresh norms are all ones, and fresh biases and sinks zero, which would hide mistakes."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("bias")):
            tensor += 0.2 * torch.randn_like(tensor)
    return model


class Watched(Scheduler):
    """Counts the tokens that prefill reads, and the evictions."""

    def __init__(self, model, budget=2**32, steps=None):
        super().__init__(Runner(model, 2**32, Recorder()), budget)
        self.runner.steps = steps or self.runner.steps
        self.read = self.evictions = 0
        prefill = self.runner.prefill

        def counted(spans):
            self.read += sum(len(span.token_ids) for span in spans)
            prefill(spans)

        self.runner.prefill = counted

    def evict(self):
        self.evictions += 1
        super().evict()


@torch.no_grad()
def paged(model, primitives=SMALL_PAGES, **options):
    return Watched(OwnLayers(forward := Forward(model), primitives, CacheLayout.of(forward)), **options)


@torch.no_grad()
def run(decoder, requests, sampling, tokenizer=None):
    complete(decoder, generations := [Generation(request) for request in under(sampling, requests)], tokenizer)
    return [each.completion() for each in generations]


def decode(decoder_type, model, requests, sampling, tokenizer=None):
    """Sample with this stock decoder, whichever the engine would choose."""
    return run(decoder_type(Forward(model), 2**32), requests, sampling, tokenizer)


def next_turn(request, completion, added=(7, 8)):
    return make_request((*request.prefix.token_ids, *completion.token_ids, *added), request.seed + 1)


@torch.no_grad()
def converse(scheduler, model, length, tokens):
    """Two samples share a prompt, one is evicted and restored, and the other has a second turn. Returns their gaps."""
    requests = under(Sampling(max_tokens=tokens), make_requests((length,), group=2))
    generations = [Generation(request) for request in requests]
    while not generations[1].logprobs:
        advance(scheduler, generations, None)
    assert scheduler.read == length - 1 and not generations[1].finish_reason
    scheduler.evict()
    advance(scheduler, generations[:1], None)  # which hands over the evicted one's last tokens
    complete(scheduler, generations, None)
    assert scheduler.read > length - 1
    completions, scheduler.read = [each.completion() for each in generations], 0
    requests.append(next_turn(requests[0], completions[0]))
    completions += run(scheduler, requests[2:], Sampling(max_tokens=max(tokens // 4, 1)))
    assert scheduler.read == 2
    return gaps(model, requests, completions)


@torch.no_grad()
def stock_logprobs(model, request, completion, temperature=1.0):
    """[tokens, vocab] from one plain forward of the whole row."""
    ids = torch.tensor([[*request.prefix.token_ids, *completion.token_ids[:-1]]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(request.prefix.token_ids) - 1 :]
    return (logits.float() / temperature).log_softmax(-1).cpu()


def gaps(model, requests, completions, temperature=1.0):
    """|engine - stock forward| for the log-prob of every sampled token."""
    rows = []
    for request, completion in zip(requests, completions, strict=True):
        expected = stock_logprobs(model, request, completion, temperature)
        rows.append(expected[range(len(expected)), completion.token_ids] - torch.tensor(completion.logprobs))
    return torch.cat(rows).abs()


def ids(completions):
    return [completion.token_ids for completion in completions]
