"""A reward from a sequence classifier."""

from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rlft.errors import UserError

_BATCH_TOKENS = 8192


class RewardModel:
    """The first logit for the whole conversation, in the model's own template. The weights load on first use.

    A dry run loads none, and so gives no scores.
    """

    def __init__(self, name: str, device: torch.device, trust_remote_code: bool, dry_run: bool = False) -> None:
        self._name, self._device, self._dry_run = name, torch.device(device), dry_run
        self._source = {"trust_remote_code": trust_remote_code}
        try:
            self._config = AutoConfig.from_pretrained(name, **self._source)
            self._tokenizer = AutoTokenizer.from_pretrained(name, mistral_format=False, **self._source)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load --reward_model {name}: {str(error).strip().splitlines()[0]}") from None
        kinds = self._config.architectures or []
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(
                f"--reward_model {name} is a {', '.join(kinds) or 'model of no stated kind'}, not a sequence "
                "classifier. To grade with a chat model, serve it and use --reward_funcs judge."
            )

    @cached_property
    def _model(self) -> Any:
        dtype = torch.float32 if self._device.type == "cpu" else "auto"
        return AutoModelForSequenceClassification.from_pretrained(
            self._name, dtype=dtype, device_map={"": self._device}, use_kernels=False, **self._source
        ).eval()

    def _encode(self, messages: list[dict]) -> list[int]:
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template(messages, return_dict=False)
        return self._tokenizer.encode("\n\n".join(message["content"] for message in messages))

    @torch.no_grad()
    def __call__(self, completions: list[str], messages: list[list], report: Any, **kwargs: Any) -> list[float | None]:
        config = self._config.get_text_config()
        encoded = [self._encode(chat) for chat in messages]
        limit = getattr(config, "max_position_embeddings", None) or max(map(len, encoded))
        report("were too long for the model, and got no score", [i for i, x in enumerate(encoded) if len(x) > limit])
        todo = sorted((i for i, ids in enumerate(encoded) if len(ids) <= limit), key=lambda i: -len(encoded[i]))
        scores: list[float | None] = [None] * len(encoded)
        while todo and not self._dry_run:
            # The model finds each row's end by its pad token. Without one it takes rows singly.
            width = len(encoded[todo[0]])
            count = 1 if config.pad_token_id is None else max(1, _BATCH_TOKENS // width)
            batch, todo = todo[:count], todo[count:]
            rows = [encoded[i] for i in batch]
            ids = torch.tensor([row + [config.pad_token_id] * (width - len(row)) for row in rows], device=self._device)
            mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=self._device)
            logits = self._model(input_ids=ids, attention_mask=mask).logits
            for index, score in zip(batch, logits[:, 0].tolist(), strict=True):
                scores[index] = score
        return scores
