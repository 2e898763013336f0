"""Requests come one at a time, each with its own limit, and learn the version of the weights."""

import asyncio
from contextlib import closing
from dataclasses import replace

from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.engine import Sampling
from rlft.runtime.event_loop import EventLoop
from tests.embedded.helpers import STOPS, ids, make_requests
from tests.engines import generate, under
from tests.tiny import make_model, make_tokenizer

SAMPLING = Sampling(max_tokens=9, stop_token_ids=STOPS)


def test_requests_that_come_in_any_order_make_the_same_batch():
    engine = EmbeddedEngine(make_model(), make_tokenizer())
    requests = [replace(each, order=place) for place, each in enumerate(under(SAMPLING, make_requests()))]
    expected = engine.generate_all(requests)

    async def late(request):
        await asyncio.sleep(0.001 * (len(requests) - request.order))
        return await engine.generate(request)

    with closing(EventLoop()) as loop, engine.awake():
        clients = loop.start(map(late, requests))
        engine._patience = 60
        engine.serve(clients)
    assert [client.result() for client in clients] == expected


def test_each_request_has_its_own_sampling():
    engine, requests = EmbeddedEngine(make_model(), make_tokenizer()), make_requests()
    samplings = [replace(SAMPLING, max_tokens=1 + i, temperature=0.5 + i % 2) for i in range(len(requests))]
    together = engine.generate_all([replace(r, sampling=s) for r, s in zip(requests, samplings, strict=True)])
    alone = [generate(engine, [request], sampling)[0] for request, sampling in zip(requests, samplings, strict=True)]
    assert ids(together) == ids(alone)
    assert [each.finish_reason for each in together] == [each.finish_reason for each in alone]
    assert {each.finish_reason for each in together} == {"stop", "length"}


def test_completions_carry_the_version_of_their_weights():
    engine = EmbeddedEngine(make_model(), make_tokenizer())
    for version in 0, 7:
        engine.publish(version)
        assert {each.version for each in generate(engine, make_requests(), SAMPLING)} == {version}
