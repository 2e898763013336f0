"""Gather the runs and fill in the page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from rlft.errors import UserError
from rlft.run.report import charts
from rlft.run.report.completions import STEPS_SHOWN, read_steps
from rlft.run.report.metrics import read_metrics
from rlft.run.stopwatch import PHASES

LOG = "logging.jsonl"
MAX_RUNS = 16
MAX_CHARTS = 120
TEXT_BUDGET = 3_000_000  # characters of completions, shared by the runs
FIRST_CHARTS = (
    *("reward", "eval_reward", "frac_reward_zero_std", "completions/mean_length", "completions/clipped_ratio"),
    *("divergence", "eval_divergence", "teacher_kl", "entropy/mean", "kl", "grad_norm"),
)
CLOCKS = {"epoch", "elapsed_time", "remaining_time"}  # not worth a chart


class ReportedRun:
    def __init__(self, folder: Path, folders: list[Path], wanted: Sequence[int]) -> None:
        self.name, self.metrics = _short_name(folder, folders), read_metrics(folder / LOG)
        try:
            self.options = dict(json.loads((folder / "args.json").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self.options = {}
            self.metrics.notes.append("args.json is missing or damaged, so the options are not shown.")
        self.steps, self.every_step = read_steps(folder / "completions.jsonl", wanted, TEXT_BUDGET // len(folders))


def write_report(paths: Sequence[Path], output: Path | None = None, steps: Sequence[int] = ()) -> Path:
    """Write the page, by default into the only run's folder or else the working directory, and return its path."""
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output must name an .html file, not {output}.")
    if len(steps) > STEPS_SHOWN:
        raise UserError(f"A report shows at most {STEPS_SHOWN} steps, not {len(steps)}.")
    try:
        folders = find_runs(paths)
        runs = [ReportedRun(folder, folders, steps) for folder in folders]
        output = output or (folders[0] if len(folders) == 1 else Path()) / "report.html"
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_render(runs, steps), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot make the report: {error}.") from None
    return output


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a run's folder, or an output folder that holds runs."""
    folders: list[Path] = []
    for path in paths:
        logs = [path / LOG] if (path / LOG).is_file() else sorted(path.glob(f"*/{LOG}"))
        if not logs:
            raise UserError(f"{path} is not a run's folder: there is no {LOG} in it, or one level below it.")
        folders += [log.parent.resolve() for log in logs]
    folders = list(dict.fromkeys(folders))
    if len(folders) > MAX_RUNS:
        raise UserError(f"That is {len(folders)} runs, and a report compares at most {MAX_RUNS}. Name fewer.")
    return folders


def _short_name(folder: Path, folders: list[Path]) -> str:
    """The shortest end of the path that no other run has."""
    ends = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
    return str(Path(*next(end for end in ends if sum(other.parts[-len(end) :] == end for other in folders) == 1)))


def _chart_order(name: str) -> tuple[int, bool, str]:
    rank = FIRST_CHARTS.index(name) if name in FIRST_CHARTS else len(FIRST_CHARTS) + ("rewards/" not in name)
    return rank, name.startswith("eval_"), name


def _render(runs: list[ReportedRun], wanted: Sequence[int]) -> str:
    names = sorted({name for run in runs for name in run.metrics.series} - CLOCKS, key=_chart_order)
    curves = [charts.Chart(name, [run.metrics.series.get(name, []) for run in runs]) for name in names[:MAX_CHARTS]]
    if any(timed := [run.metrics.reward_by_seconds for run in runs]):
        curves.insert(1, charts.Chart("reward against seconds", timed))
    options = {name: [run.options.get(name) for run in runs] for each in runs for name in each.options}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration, "value": _value}
    return environment.get_template("page.html").render(
        runs=runs,
        charts=curves,
        hidden_charts=len(names[MAX_CHARTS:]),
        layout=charts,
        phases=PHASES,
        options=options,
        differing={name: values for name, values in options.items() if values.count(values[0]) < len(values)},
        wanted=wanted,
    )


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–" if value is None else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{round(seconds, 3):.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _value(value: Any) -> str:
    return "–" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
