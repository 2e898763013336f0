"""What a trainer and a server say to each other. It is all JSON and raw tensor bytes.

    GET  /rlft/info                    -> Info
    POST /rlft/staging    TensorTable  -> Handle    makes room in the server's host memory for one whole update
    PUT  /rlft/staging/TOKEN?offset=N  bytes        fills it in buckets, unless the trainer can map it
    POST /rlft/commit     Commit                    loads it, while nothing samples
    POST /rlft/generate   Generate     -> {"completions": [Completion]}

While the engine works on a POST and makes progress, the server sends a blank line each second ahead of the JSON.
A failure is {"error": {"code": HTTP status, "message": text}}, also after such lines.
"""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from rlft.engines.engine import Sampling

PROTOCOL = 2
BUCKET_BYTES = 64 * 2**20
BODY_LIMIT = 2 * BUCKET_BYTES
DTYPES = ("bfloat16", "float16", "float32", "int64", "int32", "uint8", "bool")
ARCHITECTURE = (
    *("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("hidden_act", "tie_word_embeddings", "rope_parameters", "sliding_window", "rms_norm_eps", "num_experts_per_tok"),
)

TAKEN = HTTPStatus.CONFLICT  # another trainer has joined since
FORGOTTEN = HTTPStatus.GONE  # the server has no trainer's weights: it was restarted


@dataclass(frozen=True)
class Info:
    protocol: int
    backend: str
    model: str
    architecture: dict[str, Any]
    max_length: int
    max_lora_rank: int  # 0 if it takes no adapter


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TensorTable:
    """The tensors of an update, in order: all of the model's, or an adapter's."""

    slots: tuple[Slot, ...]
    adapter: bool


@dataclass(frozen=True)
class Handle:
    """Where a process on the server's machine finds the staging memory."""

    token: str
    pid: int
    descriptor: int
    table: TensorTable


@dataclass(frozen=True)
class Commit:
    token: str
    version: str  # random; the trainer writes it after the last tensor, which shows that the update is whole


@dataclass(frozen=True)
class SharedPrompt:
    prompt_ids: tuple[int, ...]
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Generate:
    version: str  # sample from this update or not at all
    sampling: Sampling
    groups: tuple[SharedPrompt, ...]


def architecture(config: Any) -> dict[str, Any]:
    """What must agree between two models besides the shapes of their weights, as JSON values."""
    values = config.get_text_config().to_dict()
    return json.loads(json.dumps({name: values[name] for name in ARCHITECTURE if name in values}))
