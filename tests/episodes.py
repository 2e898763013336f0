from rlft.data.episode import Episode
from rlft.data.sample import Sample


def reply_to(prompt, token_ids, text, finish_reason="stop", **fields):
    """An episode that rewards can score."""
    samples = [Sample.of(prompt.prefix, token_ids)]
    return Episode(samples=samples, prompt=prompt, text=text, finish_reason=finish_reason, **fields)
