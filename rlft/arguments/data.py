"""Where prompts come from, and how they are rendered."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlft.arguments.fields import Group, option
from rlft.errors import UserError


def text_or_file(value: str | None, flag: str) -> str | None:
    """The text of an option that may also name a .txt or .md file."""
    if value is None or not _names_a_file(value):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{flag} {value}: cannot read it as a UTF-8 text file ({error}).") from None


def unreadable(value: str | None, flag: str) -> Iterator[str]:
    try:
        text_or_file(value, flag)
    except UserError as error:
        yield str(error)


def _names_a_file(value: str) -> bool:
    # A sentence may end in ".txt" too, so a value with spaces is a path only if it exists.
    looks_like_one = len(value) < 256 and value.lower().endswith((".txt", ".md"))
    return looks_like_one and (len(value.split()) == 1 or Path(value).expanduser().exists())


@dataclass(frozen=True, kw_only=True)
class TemplateArguments(Group):
    """Prompt template"""

    system: str | None = option(None, "System prompt for chats that have none: text, or a .txt or .md file.")
    use_chat_template: bool = option(True, "Render prompts with the model's chat template, if it has one.")
    enable_thinking: bool | None = option(None, "Turn a hybrid model's thinking on or off. Default: the template's.")
    chat_template_kwargs: dict | None = option(None, "More variables for the chat template.")

    @property
    def variables(self) -> dict[str, Any]:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return {**(self.chat_template_kwargs or {}), **thinking}

    def resolved(self) -> Self:
        """A checkpoint keeps the system prompt itself, since the file may change or stay behind."""
        with suppress(UserError):  # `problems` reports it
            return replace(self, system=text_or_file(self.system, "--system"))
        return self

    def problems(self) -> Iterator[str]:
        yield from unreadable(self.system, "--system")


@dataclass(frozen=True, kw_only=True)
class DataArguments(TemplateArguments):
    """Data"""

    dataset: tuple[str, ...] = option(
        (), "Files (JSONL, JSON, CSV, TSV, Parquet), folders or hub ids, each as name[:subset][#count]."
    )
    val_dataset: tuple[str, ...] = option((), "Held-out data, written like dataset.")
    split_dataset_ratio: float = option(0.0, "Share of dataset to hold out instead.", at_least=0, below=1)
    columns: dict | None = option(None, 'Columns to rename, such as {"task": "query", "gold": "solution"}.')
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

    def problems(self) -> Iterator[str]:
        if self.val_dataset and self.split_dataset_ratio:
            yield "--val_dataset and --split_dataset_ratio both choose the held-out rows. Give one of them."
        new_names = list((self.columns or {}).values())
        if not all(isinstance(name, str) for name in new_names) or len(set(new_names)) < len(new_names):
            yield f'--columns must give each column its own new name, like {{"task": "query"}}, not {self.columns}.'
        yield from super().problems()
