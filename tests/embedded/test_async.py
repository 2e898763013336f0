"""Samples pause for the update, and go on under the new weights."""

import copy
from contextlib import closing

import pytest
import torch

from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.engine import Sampling
from rlft.runtime.event_loop import EventLoop
from tests.embedded.helpers import gaps, make_requests
from tests.engines import under
from tests.tiny import make_model, make_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def pausing(monkeypatch):
    monkeypatch.setattr("rlft.engines.embedded.engine.REPEATABLE_DEVICES", ())


def test_each_token_keeps_the_logprob_of_the_weights_that_drew_it():
    model, (request,) = make_model().to(DEVICE), under(Sampling(max_tokens=60), make_requests((20,), group=1))
    engine, old = EmbeddedEngine(model, make_tokenizer()), copy.deepcopy(model)
    with engine.awake():
        assert not engine.step([request]) and not engine.step([])
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with engine.awake():
        while not (finished := engine.step([])):
            pass
    ((_, completion),) = finished
    is_old, is_new = (gaps(each, [request], [completion]) < 1e-4 for each in (old, model))
    paused = int(is_new.byte().argmax())
    assert paused and is_old[:paused].all() and is_new[paused:].all() and len(is_new) == 60


def test_a_rollout_ends_without_waiting_for_a_later_one():
    engine = EmbeddedEngine(make_model().to(DEVICE), make_tokenizer())
    first, later = (under(Sampling(max_tokens=limit), make_requests((5,), group=2)) for limit in (2, 1000))
    with closing(EventLoop()) as loop:
        waiting = loop.start(map(engine.generate, later))
        engine.finish(loop.start(map(engine.generate, first)))
        assert not any(each.done() for each in waiting)
        assert all(each.logprobs for alike in engine._unfinished.values() for each in alike)
