"""The calculator recipe, from the options to the saved model."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

import rlft
from rlft_cli.recipe import read_recipe
from tests.distributed import processes
from tests.servers.helpers import Deployment
from tests.trainer.runs import advantaged, read_log, relative_error, take, train, trainer_for
from tests.turns.calculator import save_apprentice
from tests.turns.helpers import job_options

ROOT = Path(__file__).parents[2]
ROUNDING = 1e-2 if torch.cuda.is_available() else 2e-4  # of a log-prob in float32


@pytest.fixture(scope="session")
def apprentice(tmp_path_factory):
    return save_apprentice(tmp_path_factory.mktemp("apprentice"))


@pytest.fixture
def recipe(apprentice, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    options, _ = read_recipe("examples/calculator.yaml")
    del options["enable_thinking"]
    tiny = {"model": apprentice, "torch_dtype": "float32", "max_completion_length": 16, "max_length": 100}
    return options | tiny | {"report_to": "none", "output_dir": str(tmp_path / "run"), "add_version": False}


def assert_learns(options, summary=max, limit=ROUNDING):
    """Held-out reward rises, and the engine agrees with the trainer on each turn of each episode."""
    gaps = []
    with trainer_for(options | {"learning_rate": 1e-3}) as trainer:
        compute = trainer.method.forward_backward

        def record(episodes, meanwhile):
            for row, own in zip(rows := advantaged(episodes), trainer.method.scores(rows).logprobs, strict=True):
                turns = (row.loss_mask & ~np.r_[False, row.loss_mask[:-1]]).cumsum()[row.loss_mask]
                gaps.extend(zip(turns.tolist(), abs(own - row.rollout_logprobs).tolist(), strict=True))
            return compute(episodes, meanwhile)

        trainer.method.forward_backward = record
        trainer.train()
    first, last = trainer.run.progress.evaluations[0], trainer.run.progress.evaluations[-1]
    by_turn = {turn: summary(gap for own, gap in gaps if own == turn) for turn in dict(gaps)}
    print(f"held-out reward {first.reward:.2f} -> {last.reward:.2f}, {summary.__name__} gap by turn {by_turn}")
    assert 0.05 < first.reward < 0.5 and last.reward > 0.8
    assert last.metrics["eval_tools/call_frequency"] > 0.85 and last.metrics["eval_num_turns"] > 1.85
    assert by_turn.keys() >= {1, 2} and max(by_turn.values()) < limit
    assert any("</s>t:" in line["completion"] for line in read_log(options["output_dir"], "completions.jsonl"))
    return trainer


def test_a_model_learns_to_use_the_calculator(recipe):
    assert_learns(recipe)


@pytest.mark.gpu
def test_it_learns_in_bfloat16_on_the_fused_decoder(recipe):
    trainer = assert_learns(recipe | {"torch_dtype": "bfloat16"}, fmean, 0.03)
    assert trainer.source.collector.engine.decoder_name == "fused"


@pytest.mark.vllm
def test_it_learns_on_colocated_vllm(recipe):
    assert_learns(recipe | {"use_vllm": True, "vllm_mode": "colocate"})


@pytest.mark.vllm
def test_it_learns_on_a_vllm_server(recipe, apprentice, tmp_path):
    flags = ("--model", apprentice, "--infer_backend", "vllm", "--torch_dtype", "float32", "--vllm_max_model_len", 116)
    server = Deployment(tmp_path / "server.log", *flags)
    try:
        assert_learns(recipe | {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.wait().url})
    finally:
        server.close()


def test_the_gradient_is_that_of_the_sampled_tokens_alone(recipe):
    with trainer_for(recipe | {"tuner_type": "full", "loss_type": "dapo", "max_steps": 1}) as trainer:
        model, rows = trainer.backend.policies["policy"].model, advantaged(episodes := take(trainer))
        assert any(row.advantage and not row.loss_mask.all() for row in rows)
        plain = type(model).from_pretrained(recipe["model"]).to(model.device)
        for row in rows:
            ids = torch.tensor([*row.prefix.token_ids, *row.token_ids], device=model.device)
            logprobs = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()
            sampled = logprobs[len(row.prefix.token_ids) - 1 :][row.loss_mask]
            (-row.advantage * sampled.sum() / sum(each.loss_tokens for each in rows)).backward()
        trainer.buffer = episodes
        (gradient,) = train(trainer)
    assert relative_error(gradient, {name: p.grad.cpu() for name, p in plain.named_parameters()}) < 1e-3


def test_a_student_learns_from_a_teacher_over_its_own_turns(recipe, tmp_path):
    teacher = rlft.rlhf(**recipe | {"tuner_type": "full", "max_steps": 3, "split_dataset_ratio": 0}).checkpoint
    gkd = {"rlhf_type": "gkd", "teacher_model": str(teacher), "lmbda": 1, "max_steps": 8, "learning_rate": 3e-4}
    gkd |= {"gradient_accumulation_steps": 1}
    first, last = rlft.rlhf(**recipe | gkd | {"output_dir": str(tmp_path / "student")}).evaluations
    assert last.metrics["eval_num_turns"] > 1 and last.metrics["eval_divergence"] < first.metrics["eval_divergence"] / 2


def test_two_ranks_play_the_same_episodes_as_one(recipe, tmp_path):
    """One prompt a step leaves a rank with no episodes, and a sharded model needs it in every engine call."""
    batch = {"per_device_train_batch_size": 8, "batch_devices": 1, "max_steps": 2, "split_dataset_ratio": 0}
    alone = recipe | batch | {"tuner_type": "full", "tool_workers": 0}
    rlft.rlhf(**alone)
    processes.run(2, tmp_path, processes.train, alone | {"fsdp": True, "output_dir": str(tmp_path / "two")})
    one, two = (
        [(line["completion"], line["rewards"]) for line in read_log(tmp_path / name, "completions.jsonl")]
        for name in ("run", "two")
    )
    assert one == two and any("</s>t:" in text for text, _ in one)


def test_an_environment_trains_until_it_fails_on_one_rank_and_then_both_stop(qwen, tmp_path):
    plugin = """
        import itertools, os
        from rlft.turns import Env, envs

        games = itertools.count()

        class Flaky(Env):
            async def reset(self, config):
                assert next(games) < 2 or os.environ["RANK"] == "0", "out of order"
                return "Go " + config.data_dict["question"], {}, ""

            async def step(self, action):
                return "More", sum(map(ord, action[-1]["content"])) % 7, False, {}

        envs["flaky"] = Flaky
    """
    shape = dict(per_device_train_batch_size=2, max_completion_length=4, max_turns=2, max_steps=3, logging_steps=1)
    rows = [{"question": f"Q{n}"} for n in range(6)]
    options = job_options(qwen, tmp_path, rows, plugin, gym_env="flaky", reward_funcs=[], add_version=False, **shape)
    output = processes.run(2, tmp_path, processes.train, options, status=1)
    assert output.count("gym_scheduler raised AssertionError: out of order") >= 2
    (step,) = (line for line in read_log(tmp_path / "run") if "grad_norm" in line)
    assert step["grad_norm"] > 0 and step["num_turns"] == 2 and step["completions/max_length"] == 8
    assert step["rollout/logprob_gap"] < 1e-3 and (tmp_path / "run" / "checkpoint-1").is_dir()
    assert all("Go Q" in line["prompt"] for line in read_log(tmp_path / "run", "completions.jsonl"))
