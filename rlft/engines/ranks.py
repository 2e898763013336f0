"""Exchange plain data between training processes, without pickling."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather_json(value: Any, group: Any = None, device: torch.device | None = None) -> list[Any]:
    """Every rank's value, in rank order. `device` is where the group's back end takes its tensors."""
    text = torch.frombuffer(bytearray(json.dumps(value, default=str).encode()), dtype=torch.uint8).to(device)
    lengths = torch.zeros(dist.get_world_size(group), dtype=torch.long, device=device)
    lengths[dist.get_rank(group)] = len(text)
    dist.all_reduce(lengths, group=group)
    sizes = lengths.tolist()
    texts = [text.new_empty(max(sizes)) for _ in sizes]
    dist.all_gather(texts, torch.nn.functional.pad(text, (0, max(sizes) - len(text))), group=group)
    return [json.loads(text[:size].cpu().numpy().tobytes()) for text, size in zip(texts, sizes, strict=True)]
