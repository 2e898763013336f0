"""Where prompts come from, and how they are rendered."""

from collections.abc import Iterator
from contextlib import suppress
from string import Formatter
from typing import Any

from rlft.arguments.fields import Arguments, option


class TemplateArguments(Arguments):
    """Prompt template"""

    system: str | None = option(None, "System prompt for chats that have none: text, or a .txt or .md file.", file=True)
    use_chat_template: bool = option(True, "Render prompts with the model's chat template, if it has one.")
    enable_thinking: bool | None = option(None, "Turn a hybrid model's thinking on or off. Default: the template's.")
    chat_template_kwargs: dict | None = option(None, "More variables for the chat template.")

    @property
    def variables(self) -> dict[str, Any]:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return {**(self.chat_template_kwargs or {}), **thinking}


class DataArguments(TemplateArguments):
    """Data"""

    dataset: tuple[str, ...] = option(
        (),
        "Files (JSONL, JSON, CSV, TSV, Parquet, Arrow, Excel), patterns, folders or hub ids, each as "
        "name[:subset][#count]. A split can stand in place of the subset.",
    )
    val_dataset: tuple[str, ...] = option((), "Held-out data, written like dataset.")
    split_dataset_ratio: float = option(0.0, "Share of dataset to hold out instead.", at_least=0, below=1)
    columns: dict | None = option(None, 'Columns to rename, such as {"task": "query", "gold": "solution"}.')
    prompt_format: str | None = option(
        None, r"Builds the prompt from several columns, such as '{context}\n\n{question}\n{choices}'."
    )
    strict: bool = option(True, "Stop at a row that gives no usable prompt. With false, skip and count such rows.")
    max_length: int | None = option(
        None,
        "The most tokens in a prompt; longer ones are dropped and counted. Default: what the model's context allows, "
        "or less in rollouts of several turns, whose history it also bounds.",
        at_least=1,
        aliases=("max_prompt_length",),
    )
    dataset_shuffle: bool = option(
        True, "Take rows in random order, also for #count and the held-out share.", aliases=("shuffle_dataset",)
    )
    data_seed: int = option(42, "Seed of those choices.", at_least=0)

    @property
    def formatted_columns(self) -> tuple[str, ...]:
        """The columns that `prompt_format` names; none if it has anything but a name in braces."""
        with suppress(ValueError):
            fields = [field[1:] for field in Formatter().parse(self.prompt_format or "") if field[1] is not None]
            if all(name and not spec and not conversion for name, spec, conversion in fields):
                return tuple(str(name) for name, _, _ in fields)
        return ()

    def problems(self) -> Iterator[str]:
        if self.prompt_format is not None and not self.formatted_columns:
            yield "--prompt_format needs column names in braces, like '{question}'. Write any other brace twice."
        if self.val_dataset and self.split_dataset_ratio:
            yield "--val_dataset and --split_dataset_ratio both choose the held-out rows. Give one of them."
        new_names = list((self.columns or {}).values())
        if not all(isinstance(name, str) for name in new_names) or len(set(new_names)) < len(new_names):
            yield f'--columns must give each column its own new name, like {{"task": "query"}}, not {self.columns}.'
