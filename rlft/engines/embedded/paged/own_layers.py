"""A model's own layers on the paged cache. Only their attention is replaced, through transformers' interface for it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.paged.attention import Scoring
from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import NO_PAGE, AttentionPool, Heads, PagePool
from rlft.engines.embedded.paged.primitives import Primitives
from rlft.model.layers import rotary_embeddings
from rlft.model.overrides import Override, overridden
from rlft.model.transformers_private import attention_of, carries_state, with_attention

# transformers makes no mask for a name that has no mask function.
_UNMASKED, _WINDOW_AS_MASK = "rlft_paged", "rlft_paged_probe"
_attending: ContextVar[Callable[..., Tensor]] = ContextVar("attending")  # not every model passes on our arguments


def can_page(forward: Forward) -> bool:
    """Whether attention is all that looks at earlier tokens."""
    model, config = forward.model, forward.config
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        model.is_backend_compatible()
        and "position_ids" in forward.parameters
        and kinds <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attention_chunk_size", None)
        and not carries_state(model)
    )


class CacheLayout(NamedTuple):
    """What a model caches. Layers are known by the order in which they attend."""

    layers: list[tuple[Heads, int | None]]  # each with its window
    vocab: int

    @classmethod
    def of(cls, forward: Forward) -> "CacheLayout":
        """From one trial call."""

        def note(queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **_: Any) -> Tensor:
            if not (window is None or isinstance(window, int)):
                raise ValueError("its layers make masks of their own")
            layers.append((Heads(queries.shape[1], keys.shape[1], keys.shape[2], values.dtype), window))
            return values.new_zeros(*queries.shape[:2], values.shape[2])

        layers: list[tuple[Heads, int | None]] = []
        zero = torch.zeros(1, dtype=torch.long, device=forward.device)
        vocab = _call(forward, _WINDOW_AS_MASK, note, zero, zero, last=1).logits.shape[-1]
        if len(layers) < forward.config.num_hidden_layers:
            raise ValueError("not every layer attends through transformers' interface")
        return cls(layers, vocab)


class OwnLayers:
    """Layers that cache alike share a pool."""

    joins_weights = False

    def __init__(self, forward: Forward, primitives: Primitives, layout: CacheLayout) -> None:
        self.forward, self.primitives, self.vocab = forward, primitives, layout.vocab
        self._caps = attention_of(forward.config) != "sdpa"  # which ignores a soft cap
        self._tables: list[Override] = []
        pools = {kind: AttentionPool(*kind, primitives.page_tokens, forward.device) for kind in layout.layers}
        self._layers = [(pools[kind], pools[kind].add_layer()) for kind in layout.layers]
        self.pools: list[PagePool] = list(pools.values())

    def prepare(self, length: int) -> None:
        """RoPE that follows the length asks the device for it, which a graph cannot. So it is looked up in a table."""
        if reach := self.forward.rope_reach:
            positions = torch.arange(min(length, reach), device=self.forward.device)[None]
            like = positions.to(self.forward.dtype)
            modules = rotary_embeddings(self.forward.model.get_decoder())
            self._tables = [(each, "forward", partial(_look_up, each(like, positions))) for each in modules]

    def __call__(self, batch: PagedBatch, logits: Tensor | None = None) -> None:
        layers, places = iter(self._layers), cache(partial(_places, batch))

        def attend(queries: Tensor, keys: Tensor, values: Tensor, _: None, **options: Any) -> Tensor:
            (pool, layer), size = next(layers), values.shape[2]
            pages, offsets = places(pool)
            if skipped := len(keys) - len(queries):  # Gemma 4's late layers may compute only the tokens with logits
                queries = pad(queries, (0, 0, 0, 0, skipped, 0))
            if size < keys.shape[2]:
                values = pad(values, (0, keys.shape[2] - size))
            pool.tensors[layer][pages, :, offsets] = torch.cat([keys, values], 1).to(pool.heads.dtype)
            scale, softcap = options.get("scaling") or keys.shape[2] ** -0.5, options.get("softcap")
            scoring = Scoring(float(scale), softcap if self._caps else None, options.get("s_aux"))
            return self.primitives.attend(queries.to(pool.heads.dtype), pool, layer, batch, scoring)[skipped:, :, :size]

        last = 1 if logits is None else len(logits)
        tokens, positions = batch.tokens.long(), batch.positions.long().clamp(min=0)
        with overridden(self._tables):
            output = _call(self.forward, _UNMASKED, attend, tokens, positions, last)
        if logits is not None:
            logits.copy_(output.logits[0])


def _call(
    forward: Forward, name: str, attend: Callable[..., Tensor], tokens: Tensor, positions: Tensor, last: int
) -> Any:
    token = _attending.set(attend)
    try:
        with overridden([with_attention(forward.model.get_decoder(), name)]):
            return forward(tokens[None], last, position_ids=positions[None], use_cache=False)
    finally:
        _attending.reset(token)


def _look_up(tables: tuple[Tensor, ...], _: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(table[:, position_ids[0]] for table in tables)


def _places(batch: PagedBatch, pool: AttentionPool) -> tuple[Tensor, Tensor]:
    """Each token's page, and its place in it."""
    positions = batch.positions.long().clamp(min=0)
    pages = batch.tables[pool][batch.owners.long(), positions // pool.page_tokens].long()
    return pages.masked_fill(batch.positions < 0, NO_PAGE), positions % pool.page_tokens


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    states = (each[0].transpose(0, 1) for each in (query, key, value))  # [tokens, heads, size]
    return _attending.get()(*states, attention_mask, **options)[None].contiguous(), None


AttentionInterface.register(_UNMASKED, _attention)
AttentionInterface.register(_WINDOW_AS_MASK, _attention)
# Some models state their window only through their mask.
AttentionMaskInterface.register(_WINDOW_AS_MASK, lambda local_size=None, **_: local_size)
