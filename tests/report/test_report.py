"""`rlft report`, on run folders written here."""

import json
import math
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.errors import UserError
from rlft.run.report import charts, completions, metrics, page
from rlft.run.report.page import write_report
from rlft_cli.app import main

MARKUP = '</pre></details><script>alert(1)</script><img src="x"> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def completion_lines(steps, groups=2, text="reply"):
    for step in steps:
        for group in range(groups):
            for reward in (1.0, None):
                yield {
                    "step": step,
                    "group": group,
                    "prompt": f"question {step}.{group}",
                    "completion": text,
                    "rewards": {"accuracy": reward},
                    "advantage": 0.5,
                    "finish_reason": "stop",
                }


def make_run(folder, steps=3, text="reply", **options):
    folder.mkdir(parents=True)
    (folder / "args.json").write_text(json.dumps({"model": "tiny", "beta": 0.04} | options))
    lines = [{"step": s, "reward": s / steps, "time/rollout": 3.0, "time/update": 1.0} for s in range(1, steps + 1)]
    write_lines(folder / "logging.jsonl", [{"step": 0, "eval_reward": 0.125}, *lines])
    write_lines(folder / "completions.jsonl", completion_lines(range(1, steps + 1), text=text))
    return folder


def test_the_command_writes_a_page_into_the_run(tmp_path, capsys):
    run = make_run(tmp_path / "out" / "v0")
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(run.parent)])
    assert capsys.readouterr().out.strip() == str(run / "report.html")
    shown = Page(run / "report.html")
    assert all(text in shown.text for text in ("0.3333 → 1", "0.125", "3 s 75%", "12 s", "question 3.1", "unscored"))
    assert "left out" not in shown.text


def test_runs_are_compared(tmp_path):
    runs = [make_run(tmp_path / "a" / "run"), make_run(tmp_path / "b" / "run", beta=0.5)]
    shown = Page(write_report(runs, tmp_path / "both.html"))
    differing = shown.text.split("Options that differ")[1].split("All options")[0]
    assert differing.split() == ["Optiona/runb/run", "beta0.040.5"]
    assert shown.tags.count("polyline") == 2 * shown.tags.count("svg") > 0


def test_text_stays_text(tmp_path):
    run = make_run(tmp_path / "<u>run", text=MARKUP + "\ud800", system=MARKUP)
    write_lines(run / "logging.jsonl", [{"step": 1, MARKUP: 1.0}])
    shown = Page(write_report([run]))
    assert not {"script", "img", "u", "link"} & set(shown.tags)
    assert shown.text.count(MARKUP) == 12 + 2  # the completions, the option and the metric


def test_a_damaged_run_is_shown_as_far_as_it_goes(tmp_path):
    run = make_run(tmp_path / "run")
    (run / "args.json").unlink()
    for name in ("logging.jsonl", "completions.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 4, "loss": null, "kl": NaN}\n[]\n{"step": 5, "rew')
    text = Page(write_report([run])).text
    assert all(note in text for note in ("2 damaged line(s)", "2 value(s) are not finite", "args.json is missing"))
    assert "question 3.1" in text


def test_a_run_that_has_just_begun_has_a_page(tmp_path):
    (tmp_path / "logging.jsonl").touch()
    assert "No completions were logged" in Page(write_report([tmp_path])).text


def test_a_long_run_gives_a_small_page_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "PARSED_BYTES", 20_000)
    monkeypatch.setattr(page, "TEXT_BUDGET", 100_000)
    run = make_run(tmp_path / "run", steps=1000, text="start" + "." * 5000 + "end")
    path = write_report([run])
    text = Page(path).text
    assert path.stat().st_size < 250_000
    notes = ("training lines was read", "Only 20 of", "later groups are left out", "1,008 characters left out")
    assert all(note in text for note in notes)
    assert all(kept in text for kept in ("question 1.0", "question 1000.0", "...end", "0.125", "66.7 min"))
    chosen = Page(write_report([run], steps=[77, 5000])).text
    assert "question 77.1" in chosen
    assert "No completions were logged at step 5000" in chosen


@given(st.sets(st.integers(0, 10_000), min_size=1, max_size=40), st.integers(1, 3))
def test_seeking_finds_whole_steps(tmp_path_factory, numbers, groups):
    path = write_lines(tmp_path_factory.mktemp("run") / "c.jsonl", completion_lines(sorted(numbers), groups))
    steps, every_step = completions.read_steps(path, (), budget=10**6)
    found = [step.number for step in steps]
    assert every_step == (found == sorted(numbers)) == (len(numbers) <= completions.STEPS_SHOWN)
    assert (found[0], found[-1]) == (min(numbers), max(numbers))
    assert all([len(group.completions) for group in step.groups] == [2] * groups for step in steps)


@given(st.lists(st.floats(-1e99, 1e99), min_size=1, max_size=20), st.sampled_from([1, 100]))
def test_any_curve_fits_its_chart(values, repeats):
    chart = charts.Chart("loss", [list(enumerate(values * repeats))])
    (curve,) = chart.curves
    assert len(curve.line) <= charts.MAX_POINTS
    assert all(
        charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in curve.line + curve.band
    )
    assert 1 <= len(chart.y_ticks) <= 7
    assert all(math.isfinite(float(label)) for _, label in chart.y_ticks)


def test_a_groups_headline_skips_what_all_prompts_share():
    step = completions.Step(1, [{"prompt": "Be brief. " * 50 + f"\nWhat is {n}?"} for n in (1, 2)], budget=10**6)
    assert step.headline(step.groups[1]) == "What is 2?"


def test_overlapping_phases_do_not_lengthen_the_run(tmp_path):
    times = {"reward": 1.0, "time/rollout": 3.0, "time/update": 2.0, "step_time": 3.0}
    read = metrics.read_metrics(write_lines(tmp_path / "log", [{"step": step} | times for step in (1, 5, 10)]))
    assert (read.step_seconds, read.seconds["update"], read.reward_by_seconds[-1]) == (3, 20, (30, 1))


def test_a_spike_survives_thinning():
    (curve,) = charts.Chart("loss", [[(step, float(step == 777)) for step in range(5000)]]).curves
    assert min(y for _, y in curve.band) == charts.TOP


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(UserError, match="not a run's folder"):
        write_report([tmp_path / "nowhere"])
    run = make_run(tmp_path / "run")
    with pytest.raises(UserError, match=r"\.html file"):
        write_report([run], run / "logging.jsonl")
    for number in range(page.MAX_RUNS):
        make_run(tmp_path / f"more{number}", steps=1)
    with pytest.raises(UserError, match="at most 16"):
        write_report([tmp_path])
