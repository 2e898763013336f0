import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlft.engines.embedded.sampler import draw_uniforms, sample
from rlft.engines.engine import Sampling
from rlft.engines.stop_words import stop_word_end
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
ALMOST_ONE = 1 - 2**-24


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (9, 0.8), (1000, 1.0)])
def test_frequencies_match_transformers_truncated_distribution(top_k, top_p):
    draws, logits = 40_000, torch.randn(1, 37, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(max_tokens=1, temperature=0.8, top_k=top_k, top_p=top_p)
    tokens, logprobs = sample(logits.expand(draws, -1), torch.from_numpy(draw_uniforms(1, draws)), sampling)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 37)(None, logits / 0.8))[0].softmax(-1)
    deviation = (tokens.bincount(minlength=37) - draws * expected).abs()
    assert (deviation <= 4.5 * (draws * expected).sqrt()).all()
    torch.testing.assert_close(logprobs, (logits[0] / 0.8).log_softmax(-1)[tokens])


@given(st.lists(st.booleans(), min_size=2, max_size=70).filter(any), st.sampled_from([0.0, ALMOST_ONE]))
def test_an_impossible_token_is_never_picked(possible, uniform):
    logits = torch.tensor([possible]).float().log()
    tokens, _ = sample(logits, torch.full((1, 2), uniform), Sampling(max_tokens=1))
    assert possible[tokens.item()]


def test_a_stream_depends_only_on_its_seed():
    assert (draw_uniforms(2**63 - 1, 9)[:4] == draw_uniforms(2**63 - 1, 4)).all()


@given(
    st.text("ab é語", max_size=30), st.lists(st.text("ab é語", min_size=1, max_size=3), max_size=2), st.integers(1, 5)
)
def test_stop_words_are_found_however_the_ids_arrive(text, words, stride):
    token_ids = TOKENIZER.encode(text)  # one per byte
    ends = [text.encode().index(word.encode()) + len(word.encode()) for word in words if word in text]
    found = (stop_word_end(TOKENIZER, words, token_ids[: i + stride], i) for i in range(0, len(token_ids), stride))
    assert next(filter(None, found), None) == stop_word_end(TOKENIZER, words, token_ids) == min(ends, default=None)
