"""The contract of rlft/engines/engine.py, as tests. A subclass gives the fixture `pair`: a policy and its engine."""

from dataclasses import replace

import pytest

from rlft.engines.engine import Sampling
from tests.engines import generate, sync
from tests.servers.helpers import ROUNDING, SAMPLING, assert_follows_updates, gap, logprobs, requests
from tests.tiny import EOS, VOCAB, make_tokenizer


class Contract:
    def test_follows_large_updates(self, pair):
        assert_follows_updates(*pair)

    @pytest.mark.parametrize(
        "temperature, top_p, top_k", [(1, 1, 0), (0.3, 1, 0), (1.7, 0.5, 0), (0.6, 1, 3), (0, 1, 0)]
    )
    def test_logprobs_are_tempered_and_cover_the_vocabulary(self, pair, temperature, top_p, top_k):
        model, engine = pair
        sync(engine)
        assert gap(model, engine, Sampling(max_tokens=8, temperature=temperature, top_p=top_p, top_k=top_k)) < ROUNDING

    @pytest.mark.parametrize("sampling, worst", [({"top_k": 3}, 3), ({"temperature": 0}, 1), ({"top_p": 1e-6}, 1)])
    def test_samples_only_likely_tokens(self, pair, sampling, worst):
        model, engine = pair
        sync(engine)
        batch, ranks = requests([5], group=4), []
        for request, completion in zip(
            batch, generate(engine, batch, Sampling(max_tokens=16, **sampling)), strict=True
        ):
            rows = zip(logprobs(model, request, completion, 1), completion.token_ids, strict=True)
            ranks += [(row > row[token] + ROUNDING).sum().item() + 1 for row, token in rows]
        assert max(ranks) == worst

    def test_more_prompt_tokens_than_one_step_takes(self, pair):
        model, engine = pair
        sync(engine)
        assert gap(model, engine, replace(SAMPLING, max_tokens=2), requests(range(350, 380), group=1)) < ROUNDING

    def test_each_request_has_its_own_random_stream(self, pair):
        _, engine = pair
        sync(engine)
        batch, sampling = requests([5], group=4), Sampling(max_tokens=8)
        together = [completion.token_ids for completion in generate(engine, batch, sampling)]
        assert len(set(map(tuple, together))) == 4
        assert [completion.token_ids for completion in generate(engine, batch[2:], sampling)] == together[2:]
        assert generate(engine, [], sampling) == []

    def test_only_the_given_tokens_stop_a_completion(self, pair):
        _, engine = pair
        sync(engine)
        batch, sampling = requests([5], group=32), Sampling(max_tokens=48, temperature=100)
        whole = generate(engine, batch, sampling)
        assert {(len(each.token_ids), each.finish_reason) for each in whole} == {(48, "length")}
        assert any(EOS in each.token_ids[:-1] for each in whole)
        stops = tuple(range(VOCAB - 8, VOCAB))
        for full, cut in zip(whole, generate(engine, batch, replace(sampling, stop_token_ids=stops)), strict=True):
            end = next((i + 1 for i, token in enumerate(full.token_ids) if token in stops), None)
            assert (cut.token_ids, cut.finish_reason) == (full.token_ids[:end], "stop" if end else "length")
            assert len(cut.logprobs) == len(cut.token_ids)

    def test_a_stop_word_keeps_the_token_that_completes_it(self, pair):
        _, engine = pair
        sync(engine)
        batch, sampling = requests([5], group=8), replace(SAMPLING, max_tokens=24, top_k=0, temperature=5)
        letters = make_tokenizer().convert_tokens_to_ids(list("ABCDEFGHIJKLMNOP"))
        by_word = generate(engine, batch, replace(sampling, stop_words=tuple("ABCDEFGHIJKLMNOP")))
        by_id = generate(engine, batch, replace(sampling, stop_token_ids=tuple(letters)))
        assert [(x.token_ids, x.finish_reason) for x in by_word] == [(x.token_ids, x.finish_reason) for x in by_id]
        assert any(each.finish_reason == "stop" for each in by_word)
