"""The commands that take options and recipes. Their code is named, not imported, so that each loads only its own."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Job(NamedTuple):
    arguments: str
    pipeline: str
    summary: str
    distributed: bool = False  # NPROC_PER_NODE and NNODES launch it under torchrun


JOBS = {
    "rlhf": Job(
        "rlft.arguments.rlhf:RLHFArguments", "rlft.pipelines.rlhf:run", "Train with GRPO or another method.", True
    ),
    "sft": Job("rlft.arguments.offline:SFTArguments", "rlft.pipelines.sft:run", "Train on written replies.", True),
    "deploy": Job(
        "rlft.arguments.deploy:DeployArguments",
        "rlft.pipelines.deploy:run",
        "Serve a model to OpenAI clients and to a trainer.",
    ),
    "infer": Job(
        "rlft.arguments.infer:InferArguments", "rlft.pipelines.infer:run", "Chat with a model, or score a dataset."
    ),
    "export": Job(
        "rlft.arguments.export:ExportArguments", "rlft.pipelines.export:run", "Merge a LoRA adapter into its model."
    ),
}
JOBS["rollout"] = JOBS["deploy"]  # ms-swift's name for a trainer's server


def arguments_of(command: str, written: Mapping[str, Any]) -> Any:
    """The class of a command's options, which for `rlhf` depends on --rlhf_type."""
    if command == "rlhf":
        return resolve_name("rlft.arguments.offline:rlhf_job")(written)
    return resolve_name(JOBS[command].arguments)
