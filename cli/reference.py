"""Describe a job's options, for `--help` and for the options page: `python -m rlft_cli.reference > docs/options.md`."""

from collections import defaultdict
from pkgutil import resolve_name

from rlft.arguments.fields import REQUIRED, Arguments, Option, options_of
from rlft.arguments.offline import PREFERENCE_JOBS, SFTArguments
from rlft.arguments.values import describe_condition, describe_range, describe_type, spell

from .jobs import JOBS

INTRODUCTION = """\
# Options

<!-- Generated from rlft/arguments/ by `python -m rlft_cli.reference > docs/options.md`. -->

Each option is a flag (`--max_steps 100`), a key of a [recipe](recipes.md) (`max_steps: 100`) and, for training, a
keyword of `rlft.rlhf` (`max_steps=100`). After a flag, a list is separated by spaces and a mapping is JSON text.
`rlft COMMAND --help` prints the same descriptions."""


def sections(job: type[Arguments]) -> dict[str, list[Option]]:
    titled = defaultdict(list)
    for option in options_of(job).values():
        titled[option.title].append(option)
    return titled


def accepted(option: Option) -> str:
    return ", ".join(filter(None, [describe_type(option.type), describe_range(option.spec)]))


def default(option: Option) -> str:
    if option.default is REQUIRED:
        return "required"
    return "" if option.default is None else spell(option.default)


def meaning(option: Option) -> str:
    condition = f" Needs {describe_condition(option)}." if option.condition else ""
    return option.spec.help + condition + "".join(f" Also --{alias}." for alias in option.spec.aliases)


def help_row(option: Option) -> tuple[str, str]:
    usual = default(option) if option.default is REQUIRED or not default(option) else f"default: {default(option)}"
    return f"--{option.name}", f"{meaning(option)} [{'; '.join(filter(None, [accepted(option), usual]))}]"


def table(heading: str, options: list[Option]) -> list[str]:
    lines = ["", heading, "", "| Option | Takes | Default | Meaning |", "|---|---|---|---|"]
    for option in options:
        cells = [f"`{option.name}`", accepted(option), default(option), meaning(option)]
        lines.append("| " + " | ".join(cell.replace("|", r"\|").replace("<", r"\<") for cell in cells) + " |")
    return lines


def page() -> str:
    lines = [INTRODUCTION]
    for job in dict.fromkeys(JOBS.values()):
        names = ", ".join(f"`rlft {name}`" for name in JOBS if JOBS[name] == job)
        lines += ["", f"## {names}", "", job.summary]
        for title, options in sections(resolve_name(job.arguments)).items():
            lines += table(f"### {title}", options)
    for method, job_type in PREFERENCE_JOBS.items():
        own = [option for name, option in options_of(job_type).items() if name not in options_of(SFTArguments)]
        lines += table(f"## `rlft rlhf --rlhf_type {method}`\n\nThose of `rlft sft` but `loss_scale`, and these.", own)
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
