"""Resuming, `infer` and later runs keep a run's held-out rows, and its summary compares like with like."""

import json
import shutil
import time
from pathlib import Path

import pytest

import rlft
from rlft.arguments.export import ExportArguments
from rlft.arguments.infer import InferArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.checkpoints.saved import checkpoints_in
from rlft.errors import UserError
from rlft.pipelines import export, infer
from rlft.pipelines.prepare import prepare
from rlft.pipelines.rlhf import open_trainer
from rlft.run.outcome import Evaluation, summary
from tests.stages.jobs import write
from tests.trainer.runs import checksum, options, read_log

AUTO = dict(resume_from_checkpoint="auto")
# The first release wrote these folders, and held out these prompts. Never write them again.
RELEASED = Path(__file__).with_name("runs-0.1")
RELEASED_ROWS = {"grpo": ["q0", "q7", "q10", "q13", "q16"], "sft": ["q2", "q8", "q11", "q16"]}


def queries(prompts):
    return [prompt.messages[-1]["content"] for prompt in prompts]


def sides(job):
    with prepare(parse_job(RLHFArguments, job)) as prepared, open_trainer(prepared):
        return queries(prepared.prompts), queries(prepared.held_out or ())


def inferred(tmp_path, **flags):
    (path := tmp_path / "replies.jsonl").unlink(missing_ok=True)
    infer.run(parse_job(InferArguments, flags | dict(load_data_args=True, result_path=str(path), max_new_tokens=4)))
    return list(dict.fromkeys(line["messages"][-1]["content"] for line in read_log(tmp_path, path.name)))


def take_out(path, query):
    lines = Path(path).read_text().splitlines(keepends=True)
    Path(path).write_text("".join(line for line in lines if f'"{query}"' not in line))


def test_taking_a_row_out_keeps_the_set_and_the_comparison(model_dir, tmp_path, capsys):
    job = options(model_dir, tmp_path, split_dataset_ratio=0.1, num_generations_eval=1, **AUTO)
    write(Path(job["dataset"][0]), [{"prompt": f"q{i}"} for i in range(200)])
    train, held_out = sides(job)
    folder = rlft.rlhf(**job).folder
    assert (folder / "held_out.json").read_text() == (folder / "last" / "held_out.json").read_text()
    take_out(job["dataset"][0], train[0])
    assert sides(job | dict(max_steps=2)) == (train[1:], held_out)
    assert inferred(tmp_path, model=str(folder), reward_funcs="repetition") == held_out
    capsys.readouterr()
    rlft.rlhf(**job | dict(max_steps=2))
    assert " at step 0, " in capsys.readouterr().out
    with pytest.raises(UserError, match="can only change to 0"):
        rlft.rlhf(**job | dict(max_steps=3, split_dataset_ratio=0.2))
    assert sides(job | dict(max_steps=3, split_dataset_ratio=0)) == (train[1:], [])


def test_scores_on_other_rows_are_not_compared_and_the_earlier_best_is_kept(model_dir, tmp_path, capsys):
    def falls(completions, trainer_state, **_):
        return [i % 2 - trainer_state.global_step for i in range(len(completions))]

    job = options(model_dir, tmp_path, reward_funcs=[falls], split_dataset_ratio=0.1, save_steps=1, **AUTO)
    folder = rlft.rlhf(**job | dict(max_steps=2, save_total_limit=1)).folder
    out, err = capsys.readouterr()
    worse = "Even the best checkpoint, checkpoint-1, has a held-out reward of -0.5, against 0.5 at step 0."
    assert worse in out and worse in err
    take_out(job["dataset"][0], sides(job | dict(max_steps=3))[1][0])
    rlft.rlhf(**job | dict(max_steps=5, save_total_limit=1))
    out = capsys.readouterr().out
    assert "-2.500 at step 3, -4.500 at step 5" in out and "before step 3 had other rows" in out
    assert list(checkpoints_in(folder)) == [1, 3, 5] and (folder / "best").readlink().name == "checkpoint-3"


def test_infer_and_grpo_after_sft_with_an_overlong_reply_keep_its_rows(model_dir, tmp_path):
    job = options(model_dir, tmp_path, split_dataset_ratio=0.1)
    write(Path(job["dataset"][0]), [{"query": f"q{i}", "response": "y" * (99 if i == 3 else 1)} for i in range(201)])
    shared = {name: job[name] for name in ("model", "dataset", "split_dataset_ratio", "max_steps", "report_to")}
    sft = rlft.sft(**shared, max_length=64, output_dir=tmp_path / "sft", per_device_train_batch_size=8).folder
    held_out = inferred(tmp_path, adapters=str(sft))
    # SFT split the 200 rows that fit.
    fitting = write(tmp_path / "fitting.jsonl", [{"query": f"q{i}"} for i in range(201) if i != 3])
    assert held_out == sides(job | dict(dataset=fitting))[1] and len(held_out) == 20
    merged = export.run(parse_job(ExportArguments, dict(adapters=str(sft), output_dir=str(tmp_path / "merged"))))
    for start in dict(adapters=str(sft)), dict(model=str(merged)):
        train, scored = sides(job | start | dict(data_seed=1))
        assert scored == held_out and len(train) == 181 and not {*train} & {*held_out}


def test_val_rows_that_the_checkpoint_trained_on_are_scored_only_by_infer(model_dir, tmp_path, capsys):
    def rows(name, numbers):
        return write(tmp_path / f"{name}.jsonl", [{"query": f"q{i}"} for i in numbers])

    first = rlft.rlhf(**options(model_dir, tmp_path, dataset=rows("first", range(8)))).checkpoint
    job = options(str(first), tmp_path / "next", val_dataset=rows("val", range(5, 10)), **AUTO)
    assert sides(job)[1] == ["q8", "q9"]
    assert "3 rows of --val_dataset are not scored, because the checkpoint was trained" in capsys.readouterr().err
    second = rlft.rlhf(**job).checkpoint
    assert sides(job | dict(max_steps=2))[1] == ["q8", "q9"]
    assert inferred(tmp_path, model=str(second), reward_funcs="repetition") == ["q8", "q9"]
    with pytest.raises(UserError, match="has trained on every prompt of --val_dataset"):
        sides(options(str(first), tmp_path / "seen", val_dataset=rows("seen", range(3))))
    assert len(inferred(tmp_path, model=str(first), val_dataset=job["val_dataset"], reward_funcs="repetition")) == 5
    assert "3 of these prompts are not held out" in capsys.readouterr().err


@pytest.mark.parametrize("holder", ["dataset", "val_dataset"])
def test_a_prompt_is_the_same_whether_its_row_or_the_flag_gives_the_system_message(model_dir, tmp_path, holder):
    numbers, job = {"dataset": range(6), "val_dataset": range(4, 8)}, options(model_dir, tmp_path, system="Be brief.")
    for flag in numbers:
        system = {"system": "Be brief."} if flag == holder else {}
        job[flag] = write(tmp_path / f"{flag}.jsonl", [{"query": f"q{i}"} | system for i in numbers[flag]])
    assert sides(job) == (["q0", "q1", "q2", "q3"], ["q4", "q5", "q6", "q7"])


def test_the_sample_is_a_reply_that_changed_also_after_a_resume(model_dir, tmp_path, capsys):
    job = options(model_dir, tmp_path, split_dataset_ratio=0.5, learning_rate=0.001, seed=2, save_steps=1, **AUTO)
    rlft.rlhf(**job)
    first, middle, last = (result := rlft.rlhf(**job | dict(max_steps=2))).evaluations
    assert first.reply == last.reply and first.replies != last.replies and not middle.replies
    shown = summary(result.checkpoint, result.evaluations, 0, False)
    before, after = shown.partition("Before: ")[2].partition("\nAfter:  ")[::2]
    assert not after.startswith(f"{before}\n") and "After:" in capsys.readouterr().out


def test_the_summary_says_when_no_reply_changed_and_when_a_loss_rose(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    same = [Evaluation(step, {"eval_reward": 1.0}, replies=[["q", "a", "b"]]) for step in (0, 2)]
    shown = summary(tmp_path / "checkpoint-2", same, 0, False)
    assert "None of the 2 replies" in shown and "The best checkpoint is checkpoint-2." in shown
    losses = [Evaluation(step, {"eval_loss": 1.0 + step}) for step in (0, 2)]
    assert "made the model worse" in summary(tmp_path / "checkpoint-2", losses, 0, False)


@pytest.fixture
def released(model_dir, tmp_path, monkeypatch):
    """Gives the options that resume one of the first release's runs."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released", symlinks=True))

    def resuming(method):
        saved = json.loads(Path(method, "args.json").read_text())
        del saved["versions"]
        return saved | AUTO | dict(model=model_dir, max_steps=2)

    return resuming


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_released_run_keeps_its_split(released, model_dir, tmp_path, method):
    held_out, weights = RELEASED_ROWS[method], dict(model=model_dir, adapters=method)
    assert inferred(tmp_path, **weights) == held_out
    later = options(model_dir, tmp_path, adapters=method, dataset="rows.jsonl", split_dataset_ratio=0.25, data_seed=3)
    assert sides(later)[1] == held_out

    original, resume = Path("rows.jsonl").read_text(), rlft.sft if method == "sft" else rlft.rlhf
    take_out("rows.jsonl", "q1")
    for attempt in (lambda: resume(**released(method)), lambda: inferred(tmp_path, **weights)):
        with pytest.raises(UserError, match="no record of its held-out rows"):
            attempt()
    Path("rows.jsonl").write_text(original)
    resume(**released(method))
    take_out("rows.jsonl", "q1")
    result = resume(**released(method) | dict(max_steps=3))
    assert len(result.evaluations) == 4
    for checkpoint in (f"{method}/checkpoint-1", str(result.checkpoint)):
        assert inferred(tmp_path, model=model_dir, adapters=checkpoint) == held_out


def test_a_released_run_whose_file_is_older_keeps_its_split_under_a_template_that_has_changed(released, model_dir):
    job = released("grpo") | dict(model=shutil.copytree(model_dir, "dated"))
    template = Path("dated", "chat_template.jinja")
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    Path("grpo", "runs").mkdir()
    Path("grpo", "runs", f"events.out.tfevents.{int(time.time()) + 1}.host").touch()
    assert sides(job | dict(reward_funcs=[checksum]))[1] == RELEASED_ROWS["grpo"]
