"""Whole distillation steps against stock models, and runs that must learn."""

import copy

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import rlft
from rlft.data.episode import samples_of
from tests.checkpoints.comparing import assert_close_run, assert_same_weights
from tests.distill.jobs import LESSONS, gkd
from tests.distill.reference import divergences
from tests.distributed.processes import run, train
from tests.tiny import EOS, VOCAB, make_tokenizer, save_model
from tests.trainer.runs import (
    advantaged,
    checksum,
    gradients,
    read_log,
    relative_error,
    save_adapter,
    take,
    trained_gradients,
    trainer_for,
)

TOKENIZER = make_tokenizer()


def encode(question):
    return tuple(TOKENIZER.encode(f"<s>user: {question}</s>assistant: ", add_special_tokens=False))


BY_PROMPT = {encode(row["question"]): row for row in LESSONS}


def logits(model, prompt, reply):
    ids = torch.tensor([[*prompt, *reply.tolist()]], device=model.device)
    return model(ids).logits[0, len(prompt) - 1 : -1, :VOCAB].double()


def both_logits(student, teacher, row):
    lesson = BY_PROMPT[row.prefix.token_ids]
    other = logits(teacher.to(student.device), encode(lesson["teacher_prompt"] or lesson["question"]), row.token_ids)
    return logits(student, row.prefix.token_ids, row.token_ids), other.detach()


def chosen(scores, row):
    return scores.log_softmax(1).gather(1, torch.tensor(row.token_ids[:, None], device=scores.device))[:, 0]


def assert_gradient_is(trainer, episodes, loss_of):
    """`loss_of` takes a stock copy of the student."""
    model = trainer.backend.policies["policy"].model
    student = copy.deepcopy(model)
    loss = loss_of(student)
    expected = torch.autograd.grad(loss, [weight for weight in student.parameters() if weight.requires_grad])
    metrics = trainer.method.forward_backward(episodes).metrics
    actual = [master.grad for master in trainer.backend.optimizer.masters]
    assert relative_error(trained_gradients(model, actual), trained_gradients(student, expected)) < 1e-4
    return metrics, loss.item()


@pytest.mark.parametrize("kind", ["other", "base", "live", "adapted"])
def test_a_step_has_the_gradient_of_the_definition(model_dir, teacher_dir, tmp_path, kind):
    adapter, load = save_adapter(model_dir, tmp_path / "adapter"), AutoModelForCausalLM.from_pretrained
    settings = {
        "other": dict(teacher_model=teacher_dir, beta=0.3),
        "base": dict(teacher_model=model_dir, beta=0, tuner_type="lora", adapters=[adapter]),
        "live": dict(beta=1, tuner_type="lora", adapters=[adapter], padding_free=False),
        "adapted": dict(teacher_model=model_dir, teacher_adapters=[adapter], beta=0.5, tuner_type="lora"),
    }[kind]
    teacher = load(teacher_dir, attn_implementation="eager") if kind == "other" else load(model_dir)
    teacher = PeftModel.from_pretrained(teacher, adapter) if kind in ("live", "adapted") else teacher
    mixed = dict(sft_alpha=0.7, num_generations=2, generation_batch_size=2, per_device_train_batch_size=2)
    job = gkd(model_dir, tmp_path, gradient_accumulation_steps=6, max_tokens_per_pass=150, **settings, **mixed)
    with trainer_for(job) as trainer:
        assert trainer.backend.reference is None
        assert (trainer.backend.policies["teacher"].model is trainer.backend.weights.module) == (
            kind in ("base", "live")
        )
        rows = advantaged(episodes := take(trainer))
        written = [row for row in rows if row.rollout_logprobs is None]
        assert 0 < len(written) < len(rows) == 12
        for row in written:
            reply = TOKENIZER.encode(BY_PROMPT[row.prefix.token_ids]["response"], add_special_tokens=False)
            assert row.token_ids.tolist() == [*reply, EOS][:12]

        def loss_of(student):
            total = 0
            for row in rows:
                own, other = both_logits(student, teacher, row)
                total += divergences((own / 0.9).log_softmax(1), (other / 0.9).log_softmax(1), settings["beta"]).sum()
                total -= 0.7 * chosen(own, row).sum() * (row in written)
            return total / sum(len(row.token_ids) for row in rows)

        metrics, loss = assert_gradient_is(trainer, episodes, loss_of)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("rewarded", [False, True])
def test_a_teacher_adds_to_each_tokens_advantage_in_grpo(model_dir, teacher_dir, tmp_path, rewarded):
    settings = dict(reward_funcs=[checksum], num_generations=4) if rewarded else dict(teacher_model=teacher_dir)
    teacher = AutoModelForCausalLM.from_pretrained(model_dir if rewarded else teacher_dir, attn_implementation="eager")
    with trainer_for(gkd(model_dir, tmp_path, rlhf_type="grpo", teacher_kl_coef=0.3, beta=0, **settings)) as trainer:
        rows = advantaged(episodes := take(trainer))
        assert any(row.advantage for row in rows) == rewarded

        def loss_of(student):
            pairs = [[chosen(each / 0.9, row) for each in both_logits(student, teacher, row)] for row in rows]
            terms = [
                -((row.advantage + 0.3 * (other - own.detach())) * own).mean()
                for row, (own, other) in zip(rows, pairs, strict=True)
            ]
            return sum(terms) / len(rows)

        assert assert_gradient_is(trainer, episodes, loss_of)[0]["teacher_kl"] > 0


def test_tokens_outside_the_loss_are_read_by_both_models_and_not_compared(model_dir, teacher_dir, tmp_path):
    teacher = AutoModelForCausalLM.from_pretrained(teacher_dir, attn_implementation="eager")
    with trainer_for(gkd(model_dir, tmp_path, teacher_model=teacher_dir, lmbda=0, temperature=1)) as trainer:
        for row in (rows := samples_of(episodes := take(trainer))):
            row.loss_mask = np.arange(row.length) % 3 != 1
            row.loss_tokens = int(row.loss_mask.sum())

        def loss_of(student):
            pairs = (
                [each[row.loss_mask].log_softmax(1) for each in both_logits(student, teacher, row)] for row in rows
            )
            return torch.cat([divergences(*pair, 0.5) for pair in pairs]).mean()

        assert_gradient_is(trainer, episodes, loss_of)


@pytest.mark.parametrize("layout", [{}, pytest.param({"fsdp_offload": True}, marks=pytest.mark.gpu)], ids=str)
def test_bfloat16_is_close_to_float32(model_dir, teacher_dir, tmp_path, layout):
    job = dict(teacher_model=teacher_dir, lmbda=0, sft_alpha=0.01)
    expected = gradients(gkd(model_dir, tmp_path / "a", **job))[0]
    actual = gradients(gkd(model_dir, tmp_path / "b", torch_dtype="bfloat16", **job, **layout))[0]
    assert relative_error(actual, expected) < 0.1


def test_long_teacher_prompts_do_not_switch_the_rope_of_other_rows(tmp_path):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    model = save_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    alone, together = (gradients(gkd(model, tmp_path / str(n), lmbda=0, mini_batch_size=n))[0] for n in (1, 8))
    assert relative_error(together, alone) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["gkd", "opsd", "grpo"])
def test_the_held_out_divergence_falls(model_dir, teacher_dir, tmp_path, kind, dtype):
    plain = [{"question": row["question"]} for row in LESSONS]
    hinted = [row | {"teacher_prompt": "a hint"} for row in plain]
    settings = {
        "gkd": dict(rows=plain, teacher_model=teacher_dir, lmbda=1),
        "opsd": dict(rows=hinted, teacher_model=model_dir, lmbda=1, tuner_type="lora"),
        "grpo": dict(rows=plain, teacher_model=teacher_dir, rlhf_type="grpo", beta=0),
    }[kind]
    learning = dict(max_steps=20, adam_epsilon=1e-8, learning_rate=3e-3, max_completion_length=4, stop_words=[])
    held_out = dict(split_dataset_ratio=0.25, num_generations_eval=8, save_steps=10, per_device_train_batch_size=16)
    result = rlft.rlhf(**gkd(model_dir, tmp_path, **settings, **learning, **held_out, torch_dtype=dtype))
    first, middle, last = (line["eval_divergence"] for line in read_log(result.folder) if "eval_runtime" in line)
    assert last < middle < first and last < 0.7 * first
    assert (result.folder / "best").resolve() == result.checkpoint.resolve()
    assert not any(name in ("reward", "reward_std", "eval_reward") for line in read_log(result.folder) for name in line)


def test_any_layout_and_a_resumed_run_take_the_same_steps(model_dir, teacher_dir, tmp_path):
    """Micro-batches are small enough to leave a rank idle, and the resumed step is in the middle of a rollout."""
    shared = dict(max_steps=3, save_steps=1, steps_per_generation=2, max_tokens_per_pass=100, batch_devices=1)
    shared |= dict(split_dataset_ratio=0.15, per_device_train_batch_size=5)
    kinds = [
        dict(teacher_model=teacher_dir, sft_alpha=0.5),
        dict(lmbda=1),
        dict(teacher_model=model_dir, tuner_type="lora", lmbda=1),
        dict(teacher_model=teacher_dir, rlhf_type="grpo"),
    ]
    jobs = [gkd(model_dir, tmp_path / str(n), **shared, **kind) for n, kind in enumerate(kinds)]

    def moved(job, name, **changes):
        return job | dict(output_dir=f"{job['output_dir']}-{name}", **changes)

    def resumed(job):
        return moved(job, "resumed", resume_from_checkpoint=f"{job['output_dir']}/checkpoint-1")

    others = [(jobs[0], moved(jobs[0], "ddp")), *((job, moved(job, "fsdp", fsdp=True)) for job in jobs)]
    run(1, tmp_path, train, *jobs, resumed(jobs[0]), resumed(jobs[3]))
    run(2, tmp_path, train, *(other for _, other in others))
    for job, other in others:
        assert_close_run(other["output_dir"], job["output_dir"])
    for job in jobs[0], jobs[3]:
        assert_same_weights(resumed(job)["output_dir"], job["output_dir"])
