"""Where a stop word ends a completion. The sampled ids are cut, never encoded again."""

from bisect import bisect_left
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from rlft.engines.engine import Completion


def stop_word_end(
    tokenizer: PreTrainedTokenizerBase, words: Sequence[str], token_ids: list[int], checked: int = 0
) -> int | None:
    """How many ids to keep: up to the one that completes the first stop word. None if there is no such word.

    The first `checked` ids are known to hold none, so that only the tail is decoded.
    """
    if not words:
        return None
    # A token holds at least one byte. One more is decoded, since some tokenizers drop the first token's space.
    start = max(0, checked - max(len(word.encode()) for word in words))

    def holds_word(end: int) -> bool:
        text = tokenizer.decode(token_ids[start:end], clean_up_tokenization_spaces=False)
        return any(word in text for word in words)

    if not holds_word(len(token_ids)):
        return None
    return bisect_left(range(len(token_ids)), True, lo=checked + 1, key=holds_word)


def cut_at_stop_word(tokenizer: PreTrainedTokenizerBase, words: Sequence[str], completion: Completion) -> Completion:
    """For an engine that may have sampled past a stop word."""
    end = stop_word_end(tokenizer, words, completion.token_ids)
    return completion if end is None else Completion(completion.token_ids[:end], completion.logprobs[:end], "stop")
