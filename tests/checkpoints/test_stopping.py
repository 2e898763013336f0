"""However a run ends, it can go on, and ends with the weights of one that was left alone."""

import itertools
import math
import os
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import rlft
from rlft.arguments.distributed import Layout
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.optimizer import Optimizer
from rlft.checkpoints.jobs import parse_job
from rlft.checkpoints.saved import checkpoints_in, flaw
from rlft.engines.embedded import EmbeddedEngine
from rlft.errors import RunError, UserError
from rlft.model.policy import Policy
from rlft.run.stopping import resume_command
from rlft.runtime import mesh, watchdog
from rlft.trainer.loop import Trainer
from tests.checkpoints.comparing import Mishap, assert_close_run, assert_same_run, assert_same_weights, tensors
from tests.distributed.processes import is_alive, run, started, statuses, train, wait_for
from tests.trainer.runs import options, read_log

# Steps straddle rollouts, so that a stop leaves rows in the queue. Rollouts follow 0, 1, 3 and 4 finished steps.
SETTINGS = dict(
    max_steps=5, save_steps=2, save_total_limit=1, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    steps_per_generation=3, batch_devices=1, split_dataset_ratio=0.05, num_generations_eval=1, max_completion_length=6,
    logging_steps=2, reward_funcs=[Mishap("nothing")],
)  # fmt: skip
AUTO = dict(resume_from_checkpoint="auto")
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink")


@pytest.fixture(scope="module")
def undisturbed(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run(1, folder, train, options(model_dir, folder, **SETTINGS))
    return folder / "run"


@pytest.fixture
def job(model_dir, tmp_path):
    return options(model_dir, tmp_path, **SETTINGS)


def saved_steps(job):
    return list(checkpoints_in(Path(job["output_dir"])))


def fail(job, error):
    """Exits with 0 if the run raises `error`, and leaves nothing behind."""
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(error) as raised:
        rlft.rlhf(**job)
    print(repr(raised.value))
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("mishap", "error", "step"),
    [
        (Mishap("SIGINT", 1), KeyboardInterrupt, 1),
        (Mishap("SIGTERM", 3), SystemExit, 3),
        (Mishap("SIGHUP", 1), SystemExit, 1),
        (Mishap("error", 3), RunError, 3),
        (Mishap("error", 2), RunError, 2),  # in an evaluation, which is then made up for
    ],
)
def test_a_stopped_run_loses_no_step(job, undisturbed, tmp_path, mishap, error, step):
    output = run(1, tmp_path, fail, job | dict(reward_funcs=[mishap]), error)
    assert f"resume_from_checkpoint='{job['output_dir']}/checkpoint-{step}'" in output
    run(1, tmp_path, train, job | AUTO)
    assert_same_run(job["output_dir"], undisturbed)


def fail_in(job, owner, name, call, event, error, rank=0):
    """Something happens in one rank's `call`-th call of a method."""
    method, calls = getattr(owner, name), itertools.count(1)

    def disturbed(*arguments):
        if next(calls) == call and int(os.environ.get("RANK", 0)) == rank:
            if event == "SIGTERM":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                raise event
        return method(*arguments)

    setattr(owner, name, disturbed)
    fail(job, error)


@pytest.mark.parametrize(
    "disturbance",
    [
        (EmbeddedEngine, "step", 3, ValueError("no memory"), RunError),
        (Optimizer, "zero_grad", 2, "SIGTERM", SystemExit),  # after the step's rows were taken
        (Optimizer, "copy_masters_to_model", 1, "SIGTERM", SystemExit),  # while the weights change
    ],
)
def test_a_step_is_neither_lost_nor_doubled(job, undisturbed, tmp_path, disturbance):
    run(1, tmp_path, fail_in, job, *disturbance)
    assert saved_steps(job) == [1]
    run(1, tmp_path, train, job | AUTO)
    assert_same_run(job["output_dir"], undisturbed)


def test_a_stop_saves_the_state_despite_save_only_model(job, undisturbed, tmp_path):
    job |= dict(save_only_model=True)
    run(1, tmp_path, fail_in, job, Optimizer, "zero_grad", 3, "SIGTERM", SystemExit)
    assert saved_steps(job) == [2]
    run(1, tmp_path, train, job | AUTO | dict(save_only_model=False))
    assert_same_run(job["output_dir"], undisturbed)


def test_a_signal_does_not_wait_for_a_slow_reward(job, tmp_path):
    job |= dict(reward_funcs=[Mishap("hang")], logging_steps=1)
    with started(1, tmp_path / "output.txt", train, job) as processes:
        wait_for(lambda: (log := tmp_path / "run" / "logging.jsonl").exists() and '"step": 3' in log.read_text())
        time.sleep(0.3)
        processes[0].terminate()
        assert statuses(processes, 60) == [128 + signal.SIGTERM]
    assert max(saved_steps(job)) == 3


def sleep_in_the_step(job):
    Trainer.train_step = lambda _: (print("stepping", flush=True), time.sleep(600))
    fail(job, KeyboardInterrupt)


def test_a_second_ctrl_c_quits_at_once(job, tmp_path):
    log = tmp_path / "output.txt"
    with started(1, log, sleep_in_the_step, job) as processes:
        wait_for(lambda: log.exists() and "stepping" in log.read_text())
        os.kill(processes[0].pid, signal.SIGINT)
        assert statuses(processes, 1.5) == [None]
        os.kill(processes[0].pid, signal.SIGINT)
        assert statuses(processes, 60) == [0]


def test_no_command_is_printed_for_tools_that_only_python_can_pass(job, tmp_path):
    args = parse_job(RLHFArguments, job | dict(reward_funcs=["format"], tools=[lambda: 0]))
    assert resume_command(args, tmp_path).startswith("call rlft.rlhf again")


def test_a_run_on_another_thread_saves_on_an_error(job):
    with ThreadPoolExecutor() as pool, pytest.raises(RunError, match="boom"):
        pool.submit(rlft.rlhf, **job | dict(reward_funcs=[Mishap("error")])).result()
    assert max(saved_steps(job)) == 3


def die(job, event, seconds):
    """SIGKILL at the `event`-th file operation in the run's folder, or `seconds` into training."""
    events, train_ = itertools.count(1), Trainer.train

    def audit(name, details):
        # rmtree names its files relative to an open folder.
        is_ours = name in FILE_EVENTS and (job["output_dir"] in str(details[0]) or name in ("os.remove", "os.rmdir"))
        if is_ours and next(events) == event:
            os.kill(os.getpid(), signal.SIGKILL)

    def timed(trainer):
        timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
        timer.daemon, started_at = True, time.monotonic()
        timer.start()
        train_(trainer)
        print(f"\n{next(events) - 1} {time.monotonic() - started_at}", file=sys.stderr)

    sys.addaudithook(audit)
    Trainer.train = timed
    rlft.rlhf(**job)
    if event or seconds < 600:
        time.sleep(600)


def test_sigkill_at_twenty_moments(job, undisturbed, tmp_path):
    counted = run(1, tmp_path, die, job, None, 600)
    events, seconds = next(map(float, line.split()) for line in counted.splitlines() if line[:1].isdigit())
    rng, drafts = random.Random(0), 0
    moments = [(event, 600) for event in rng.sample(range(1, int(events)), 14)]
    moments += [(None, rng.uniform(0, seconds)) for _ in range(6)]
    for number, moment in enumerate(moments):
        folder = tmp_path / str(number)
        trial = job | AUTO | dict(output_dir=str(folder))
        run(1, tmp_path, die, trial, *moment, status=-signal.SIGKILL)
        drafts += any(folder.glob(".checkpoint-*.partial"))
        assert not any(map(flaw, checkpoints_in(folder).values()))
        run(1, tmp_path, train, trial)
        assert_same_run(folder, undisturbed)
        assert checkpoints_in(folder).keys() == checkpoints_in(undisturbed).keys()
        assert (folder / "best").readlink() == (undisturbed / "best").readlink()
    assert drafts >= 5  # so saves were among the moments


def fill_the_disk(job, most_bytes):
    """From the third step on, the kernel refuses to let a file grow beyond `most_bytes`."""
    step = Trainer.train_step

    def limited(trainer):
        if trainer.run.step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, resource.RLIM_INFINITY))
        step(trainer)

    Trainer.train_step = limited
    with pytest.raises(RunError, match=r"Cannot save .*checkpoint-4"), Path(os.devnull).open("w") as sys.stderr:
        rlft.rlhf(**job)


@pytest.mark.parametrize(("ranks", "most_bytes"), [(1, 3_000), (1, 600_000), (2, 100_000)])
def test_a_full_disk_costs_only_the_steps_since_the_last_save(job, undisturbed, tmp_path, ranks, most_bytes):
    run(ranks, tmp_path, fill_the_disk, job | dict(fsdp=ranks > 1), most_bytes)
    folder = Path(job["output_dir"])
    assert saved_steps(job) == [2] and not list(folder.glob(".*partial")) and read_log(folder, "completions.jsonl")
    run(1, tmp_path, train, job | AUTO)
    (assert_same_weights if ranks == 1 else assert_close_run)(folder, undisturbed)


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize(("event", "error"), [("error", RunError), ("SIGTERM", SystemExit)])
def test_one_ranks_mishap_makes_all_save_and_exit(job, undisturbed, tmp_path, fsdp, event, error):
    output = run(2, tmp_path, fail, job | dict(reward_funcs=[Mishap(event, rank=1)], fsdp=fsdp), error)
    assert output.count("saved up to step 3") == 1 and output.count("boom" if error is RunError else "Exit(143)") == 2
    run(1, tmp_path, train, job | AUTO)
    assert_close_run(job["output_dir"], undisturbed)


def test_one_ranks_engine_error_does_not_strand_ranks_that_decode_in_lockstep(job, tmp_path):
    disturbance = (EmbeddedEngine, "_advance_first", 14, RunError("not finite"), RunError, 1)
    assert run(2, tmp_path, fail_in, job | dict(fsdp=True), *disturbance).count("not finite") == 2
    assert saved_steps(job) == [1]


def fail_beside_a_stuck_rank():
    def work():
        if os.environ["RANK"] == "1":
            raise RunError("the cause")
        time.sleep(600)

    mesh.QUIET_SECONDS = 0.1
    with mesh.Mesh.join(torch.device("cpu"), Layout(), patience=600) as ranks:
        ranks.together(work)


def test_a_failed_rank_tells_why_while_another_is_stuck(tmp_path):
    log = tmp_path / "output.txt"
    log.touch()
    with started(2, log, fail_beside_a_stuck_rank):
        wait_for(lambda: "Rank 1 waits for the others to stop too: the cause" in log.read_text())


def hang_beside(job, event):
    """Rank 0 is in no collective when rank 1 ends, so only its watchdog can tell."""
    watchdog.GRACE_SECONDS = 2
    ending = (lambda _: os.kill(os.getpid(), signal.SIGKILL)) if event == "SIGKILL" else None
    Trainer.train_step = ending if os.environ["RANK"] == "1" else lambda _: time.sleep(600)
    train(job)


@pytest.mark.parametrize(("event", "status"), [("SIGKILL", -signal.SIGKILL), ("bug", 1)])
def test_when_one_rank_dies_the_others_exit(job, tmp_path, event, status):
    with started(2, tmp_path / "output.txt", hang_beside, job, event) as processes:
        assert statuses(processes, 60) == [1, status]
    output = (tmp_path / "output.txt").read_text()
    assert "rank 0 stops" in output
    assert event != "bug" or output.index("Error on rank 1") < output.index("rank 0 stops")


def run_out_of_memory(job):
    def learn(*_, **__):
        raise torch.OutOfMemoryError

    watchdog.GRACE_SECONDS = 2
    if os.environ["RANK"] == "1":
        Policy.learn = learn
    train(job)


@pytest.mark.parametrize(("fsdp", "advice"), [(False, "--max_completion_length"), (True, "--max_tokens_per_pass")])
def test_one_rank_out_of_memory_ends_all_with_advice(job, tmp_path, fsdp, advice):
    assert advice in run(2, tmp_path, run_out_of_memory, job | dict(fsdp=fsdp), status=1)


def spoil_one_gradient(job):
    learn = Policy.learn
    if os.environ["RANK"] == "1":
        Policy.learn = lambda *arguments, **settings: learn(*arguments, **settings | dict(loss_scale=math.nan))
    fail(job, RunError)


@pytest.mark.parametrize("fsdp", [False, True])
def test_one_ranks_gradient_that_is_not_finite_reaches_no_weights(job, tmp_path, fsdp):
    assert "not finite in 3 steps" in run(2, tmp_path, spoil_one_gradient, job | dict(fsdp=fsdp))
    torch.testing.assert_close(tensors(tmp_path / "run" / "last"), tensors(job["model"]), rtol=0, atol=0)
    run(1, tmp_path, train, job | AUTO)


def train_without_a_shared_folder(job):
    fail(job | dict(output_dir=job["output_dir"] + "-missing" * int(os.environ["RANK"])), UserError)


def test_ranks_that_find_different_checkpoints_refuse_to_start(job, undisturbed, tmp_path):
    assert "same run folder" in run(
        2, tmp_path, train_without_a_shared_folder, job | AUTO | {"output_dir": str(undisturbed)}
    )


def test_a_rank_that_freezes_is_given_up_on(job, tmp_path):
    job |= dict(reward_funcs=[Mishap("SIGSTOP", 1, rank=1)], ddp_timeout=3)
    with started(2, tmp_path / "output.txt", train, job) as processes:
        assert statuses(processes[:1], 60) == [1]
    assert "--resume_from_checkpoint auto" in (tmp_path / "output.txt").read_text()


def launch_and_vanish(job, pids):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    if pid := os.fork():
        Path(pids, f"{pid}.pid").touch()
        time.sleep(600)
    train(job)


def test_ranks_do_not_outlive_a_killed_launcher(job, tmp_path):
    job |= dict(reward_funcs=[Mishap("hang")])
    with started(2, tmp_path / "output.txt", launch_and_vanish, job, tmp_path) as launchers:
        wait_for(lambda: saved_steps(job))
        ranks = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]
        try:
            launchers[0].kill()
            wait_for(lambda: not any(map(is_alive, ranks)), 60)
        finally:
            for rank in filter(is_alive, ranks):
                rank.kill()
    assert len(ranks) == 2 and "its launcher is gone" in (tmp_path / "output.txt").read_text()


def train_with_slow_beats(job):
    watchdog.GRACE_SECONDS = watchdog.BEAT_SECONDS / 100
    train(job)


def test_a_pause_between_beats_is_no_failure(job, tmp_path):
    assert "stops" not in run(2, tmp_path, train_with_slow_beats, job)
