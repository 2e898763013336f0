import random

import torch
from peft import LoraConfig, get_peft_model

from rlft.engines.embedded.batching import generate
from rlft.engines.embedded.forward import Forward
from tests.engines import make_request, under
from tests.tiny import VOCAB

STOPS = tuple(range(10, 40))  # about one token in nine, so that lengths are uneven


def make_requests(lengths=(3, 13, 1), group=3, seed=0):
    rng = random.Random(seed)
    prompts = [tuple(rng.choices(range(VOCAB), k=length)) for length in lengths]
    return [make_request(prompt, rng.getrandbits(63)) for prompt in prompts for _ in range(group)]


def with_lora(model, **options):
    """An adapter that already changes the model."""
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})
    return get_peft_model(model, config).eval()


@torch.no_grad()
def decode(decoder_type, model, requests, sampling, budget=2**32):
    """Sample with this decoder, whichever the engine would choose."""
    return generate(decoder_type(Forward(model).merged()), under(sampling, requests), tokenizer=None, budget=budget)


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
