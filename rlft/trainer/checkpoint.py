"""Save the policy where plain transformers or peft loads it."""

from pathlib import Path

from peft import PeftModel
from torch import nn
from transformers import PreTrainedTokenizerBase

from rlft.arguments.rlhf import RLHFArguments
from rlft.model.lora import TRAINED
from rlft.trainer.run_folder import write_args


def save_checkpoint(
    folder: Path, step: int, model: nn.Module, tokenizer: PreTrainedTokenizerBase, args: RLHFArguments, best: bool
) -> None:
    """Written aside and then renamed, so a folder with a checkpoint's name is always whole."""
    checkpoint, draft = folder / f"checkpoint-{step}", folder / f".checkpoint-{step}.partial"
    model.save_pretrained(draft, **({"selected_adapters": [TRAINED]} if isinstance(model, PeftModel) else {}))  # type: ignore[operator]
    tokenizer.save_pretrained(draft)
    write_args(draft, args)
    draft.rename(checkpoint)
    for name in ("last", "best") if best else ("last",):
        link = folder / f".{name}.partial"
        link.symlink_to(checkpoint.name)
        link.replace(folder / name)
