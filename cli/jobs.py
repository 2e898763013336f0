"""The commands that take options and recipes. Their code is named, not imported, so that each loads only its own."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Job(NamedTuple):
    pipeline: str  # a module of rlft.pipelines
    arguments: str
    summary: str


JOBS = {
    "rlhf": Job("rlhf", "rlft.arguments.rlhf:RLHFArguments", "Train with GRPO or another method."),
    "sft": Job("sft", "rlft.arguments.offline:SFTArguments", "Train on written replies."),
    "deploy": Job("deploy", "rlft.arguments.deploy:DeployArguments", "Serve a model to OpenAI clients and trainers."),
    "infer": Job("infer", "rlft.arguments.infer:InferArguments", "Chat with a model, or score a dataset."),
    "export": Job("export", "rlft.arguments.export:ExportArguments", "Merge a LoRA adapter into its model."),
}
JOBS["rollout"] = JOBS["deploy"]  # ms-swift's name for a trainer's server


def arguments_of(command: str, written: Mapping[str, Any]) -> Any:
    """The class of a command's options, which for `rlhf` depends on --rlhf_type."""
    if command == "rlhf":
        return resolve_name("rlft.arguments.offline:rlhf_job")(written)
    return resolve_name(JOBS[command].arguments)
