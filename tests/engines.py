"""Shorthands for calling any engine."""

from dataclasses import replace

from rlft.data.sample import Prefix
from rlft.engines.engine import Request, Sampling


def make_request(token_ids, seed):
    return Request(Prefix.of(token_ids), seed, Sampling(max_tokens=1))


def under(sampling, requests):
    return [replace(request, sampling=sampling) for request in requests]


def generate(engine, requests, sampling):
    return engine.generate_all(under(sampling, requests))


def sync(engine):
    engine.publish(engine.version + 1)


def edit_completions(engine, edit):
    """From now on, pass every completion through `edit(request, completion)`."""
    step = engine.step
    engine.step = lambda new: [(request, edit(request, completion)) for request, completion in step(new)]
