"""Prompts that were put into a chat template before they were saved."""

import re
from typing import Any

from rlft.data.messages import Message
from rlft.data.rows import BadRow

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Za-z_/]+\]")
# How other families' prompts begin.
_FOREIGN = (
    *("<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|user|>", "<|system|>", "<|start|>"),
    *("<start_of_turn>", "<bos>", "<｜begin▁of▁sentence｜>", "<｜User｜>", "[INST]", "<s>[INST]", "[gMASK]"),
)
_AS_WRITTEN = "Write it as messages, or give --use_chat_template false to use it as it is"


class Markup:
    """What the template writes around a user's message."""

    def __init__(self, tokenizer: Any, before: str, after: str, closing: str) -> None:
        """`after` leads on to the reply. `closing` ends the message when no reply is asked for."""
        self._bos = tokenizer.bos_token if tokenizer.bos_token and before.startswith(tokenizer.bos_token) else ""
        self._after, self._closing = after, closing.strip()
        self._seam = after.partition("<think>")[0].strip()
        found, added = _MARKER.findall(before), tokenizer.get_added_vocab()
        first = ["".join(before.lstrip().partition(marker)[:2]) for marker in found[:1]]
        self._own = (*first, *found[-1:], *(marker for marker in found if marker in added))
        self._starts = (*self._own, *_FOREIGN)
        self._ends = (self._seam, after.strip()) if _MARKER.search(self._seam) else ()

    def is_in(self, text: str) -> bool:
        text = text.strip()
        return text.startswith(self._starts) or text.endswith(self._ends)

    def prompt(self, messages: list[Message]) -> str:
        """The text as it is, which may end in the beginning of a reply."""
        text = messages[-1]["content"]
        if len(messages) > 1:
            raise BadRow("the prompt has chat markers, so it can take no system prompt or other turns. Remove them")
        is_closed = self._closing and text.rstrip().endswith(self._closing)
        if not text.lstrip().startswith(self._own) or not (is_closed or self._seam in text):
            raise BadRow(f"the prompt has chat markers, but not as this model's template writes them. {_AS_WRITTEN}")
        if is_closed:
            text = text.rstrip().removesuffix(self._closing) + self._after
        return self._bos + text.lstrip().removeprefix(self._bos)
