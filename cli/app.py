"""The `rlft` command: read the options, check them, and hand the job to its pipeline."""

import sys
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rlft.arguments.training import TrainingArguments
from rlft.arguments.world import processes_to_launch
from rlft.checkpoints.jobs import parse_job
from rlft.console import as_text, notice
from rlft.errors import RunError, UserError

from .flags import split_flags
from .jobs import JOBS, arguments_of
from .launch import launch
from .recipe import load_recipe
from .reference import help_row, sections

RECIPE_HELP = "A YAML or JSON file of the options below. Flags win over it."

app = typer.Typer(
    help="Fine-tune language models with GRPO.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts faster, and never shortens a long flag to fit
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


class JobCommand(TyperCommand):
    """A command whose flags are a job's fields. `parse` reads them, because typer would stop at the first mistake."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if set(ctx.help_option_names) & set(args):
            ctx.meta["flags"] = split_flags([word for word in args if word not in ctx.help_option_names])[1]
            super().parse_args(ctx, ["--help"])
        ctx.args = args
        return args

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Recipe"):
            formatter.write_dl([("RECIPE, --config RECIPE", RECIPE_HELP)])
        for title, options in sections(arguments_of(ctx.info_name, ctx.meta["flags"])).items():
            with formatter.section(title):
                formatter.write_dl([help_row(option) for option in options])


def read_job(name: str, words: Sequence[str], **settings: Any) -> Any:
    """The checked options of `rlft NAME WORDS...`."""
    recipe, flags = split_flags(words)
    written = load_recipe(recipe) if recipe else {}
    return parse_job(arguments_of(name, written | flags), written, flags, **settings)


def run_job(ctx: typer.Context) -> None:
    name = str(ctx.info_name)
    notices: list[str] = []
    args = read_job(name, ctx.args, notify=notices.append)
    if isinstance(args, TrainingArguments) and processes_to_launch() and not args.dry_run:
        raise typer.Exit(launch([name, *ctx.args]))  # rank 0 gives the notices
    for line in notices:
        notice(line)
    resolve_name(f"rlft.pipelines.{JOBS[name].pipeline}:run")(args)


for command, job in JOBS.items():
    app.command(command, cls=JobCommand, help=job.summary, options_metavar="[RECIPE] [--OPTION VALUE]...")(run_job)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders that hold runs.")],
    output: Annotated[Path | None, typer.Option(help="The page. Default: report.html, in the run if only one.")] = None,
    step: Annotated[list[int] | None, typer.Option(help="Show this step's completions. May be repeated.")] = None,
) -> None:
    """Write one offline HTML page about runs."""
    from rlft.run.report.page import write_report

    print(write_report(runs, output, step or ()))


def main(words: Sequence[str] | None = None) -> None:
    try:
        app(words, prog_name="rlft")
    except (UserError, RunError, OSError) as error:
        print(as_text(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
