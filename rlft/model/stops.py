"""The tokens that end a reply."""

from collections.abc import Iterable
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from rlft.errors import UserError

_REPLY = "Zyzzyva"


def all_stops(declared: Iterable[Any], tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """`declared` are values of `eos_token_id`: None, an id or a list."""
    entries = (*declared, tokenizer.eos_token_id, _end_of_turn(tokenizer))
    ids = [i for entry in entries for i in (entry if isinstance(entry, list) else [entry]) if i is not None]
    if wrong := [i for i in ids if not isinstance(i, int)]:
        raise UserError(f"eos_token_id in the model's generation_config.json must hold token ids, not {wrong[0]!r}.")
    return tuple(sorted(set(ids)))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special token that the chat template writes after a reply. A base model often does not declare it."""
    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": _REPLY}]
    try:
        closing = tokenizer.apply_chat_template(chat, tokenize=False).partition(_REPLY)[2].lstrip()
    except (jinja2.TemplateError, TypeError, ValueError):  # there is no template, or it takes no such chat
        return []
    added = {token.strip(): index for token, index in tokenizer.get_added_vocab().items()}
    matches = [token for token in added if token and closing.startswith(token)]
    return [added[max(matches, key=len)]] if matches else []
