"""The folder that holds one run."""

import json
import re
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from rlft.arguments.output import OutputArguments
from rlft.arguments.parsing import to_dict
from rlft.arguments.rlhf import RLHFArguments
from rlft.errors import UserError

PACKAGES = ("rlft", "torch", "transformers", "trl", "peft", "datasets", "triton", "liger_kernel", "vllm", "lmdeploy")


def create_run_folder(args: OutputArguments) -> Path:
    assert args.output_dir is not None
    folder = Path(args.output_dir)
    if args.add_version:
        numbers = [int(match[1]) for path in folder.glob("v*") if (match := re.match(r"v(\d+)-", path.name))]
        folder /= f"v{max(numbers, default=-1) + 1}-{datetime.now():%Y%m%d-%H%M%S}"
    if (folder / "logging.jsonl").exists():
        raise UserError(f"{folder} already holds a run. Choose another --output_dir, or use --add_version true.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the run's folder {folder}: {error.strerror}. Choose another --output_dir."
        ) from error
    return folder


def describe(args: RLHFArguments) -> dict[str, Any]:
    """What args.json holds. It is also a recipe for the same run."""
    return to_dict(args) | {
        "versions": {name: found.version for name in PACKAGES for found in distributions(name=name)}
    }


def write_args(folder: Path, args: RLHFArguments) -> None:
    (folder / "args.json").write_text(json.dumps(describe(args), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
