"""Where prompts come from, and how they are rendered."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import Formatter
from typing import Any, Self

from rlft.arguments.fields import Arguments, option
from rlft.errors import UserError


class Verbatim(str):
    """Text that is never taken for a file's name."""

    def __str__(self) -> str:
        return self


def text_or_file(value: str | None, flag: str) -> str | None:
    """The text of an option that may also name a .txt or .md file."""
    if value is None or isinstance(value, Verbatim) or not names_a_file(value):
        return value
    try:
        return Verbatim(Path(value).expanduser().read_text(encoding="utf-8-sig").strip())
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{flag} {value}: cannot read it as a UTF-8 text file ({error}).") from None


def unreadable(value: str | None, flag: str) -> Iterator[str]:
    try:
        text_or_file(value, flag)
    except UserError as error:
        yield str(error)


def names_a_file(value: str) -> bool:
    # A sentence may end in ".txt" too, so a value with spaces is a path only if it exists.
    looks_like_one = len(value) < 256 and value.lower().endswith((".txt", ".md"))
    return looks_like_one and (len(value.split()) == 1 or Path(value).expanduser().exists())


@dataclass(frozen=True, kw_only=True)
class TemplateArguments(Arguments):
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
        yield from super().problems()
