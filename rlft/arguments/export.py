"""The options of `rlft export`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from rlft.arguments.data import TemplateArguments
from rlft.arguments.fields import Arguments, option
from rlft.arguments.model import ModelArguments


class ExportArguments(Arguments):
    """Export"""

    merge_lora: bool = option(True, "Merge the adapter into the model's weights.")
    output_dir: str | None = option(None, "Folder for the result. Default: the checkpoint's, with -merged added.")
    exist_ok: bool = option(False, "Allow output_dir to hold files already, and overwrite them.")
    stop_words: tuple[str, ...] = option((), "Texts that end a reply, recorded for `rlft infer`.")

    model: ModelArguments
    template: TemplateArguments

    def resolved(self) -> Self:
        source = Path([*self.model.adapters, self.model.model][0])
        folder = source.resolve() if source.is_symlink() or not source.name else source  # `last` moves on
        return replace(self, output_dir=self.output_dir or f"{folder if folder.exists() else folder.name}-merged")

    def problems(self) -> Iterator[str]:
        target = Path(str(self.output_dir)).expanduser()
        if self.model.adapters and not self.merge_lora:
            yield "With --merge_lora false there is nothing to do: peft and vLLM load the checkpoint as it is."
        if self.model.quant_method and not self.model.adapters:
            yield "An export is not quantised: leave out --quant_method. It only says what an adapter was trained on."
        if any(Path(source).resolve() == target.resolve() for source in (self.model.model, *self.model.adapters)):
            yield f"--output_dir {target} is what is being exported. Choose another folder."
        elif target.is_file() or (target.is_dir() and any(target.iterdir()) and not self.exist_ok):
            yield f"{target} exists. Choose another --output_dir, or overwrite a folder with --exist_ok true."
