"""Distillation's options and rows."""

import pytest

from rlft.arguments.parsing import to_dict
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError
from rlft.pipelines.prepare import prepare
from tests.distill.jobs import LESSONS, gkd
from tests.tiny import EOS, VOCAB, make_tokenizer, save_model
from tests.trainer.runs import save_adapter

GKD = dict(rlhf_type="gkd", model="student", teacher_model="teacher", dataset="data")


def prepared(job):
    with prepare(parse_job(RLHFArguments, job)) as result:
        return result


def test_gkd_has_its_own_defaults_which_survive_a_checkpoint():
    notices = []
    args = parse_job(RLHFArguments, GKD, notify=notices.append)
    assert (args.objective.beta, args.distillation.lmbda, args.sampling.temperature) == (0.5, 0.5, 0.9)
    assert (args.grpo.num_generations, args.batch.step_rows) == (1, 16)
    assert parse_job(RLHFArguments, to_dict(args), notify=notices.append) == args
    assert notices == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(beta=1.5), "from 0 .* to 1"),
        (dict(loss_type="dapo"), "--loss_type belongs to GRPO"),
        (dict(ref_model="other"), "--ref_model belongs to GRPO"),
        (dict(lmbda=1, sft_alpha=0.1), "Lower --lmbda"),
        (dict(async_generate=True), "needs --lmbda 1"),
        (dict(teacher_model=None, teacher_adapters=["a"]), "needs --teacher_model"),
        (dict(gkd_logits_topk=20), "does not support --gkd_logits_topk"),
        (dict(rlhf_type="grpo", use_liger_loss=True), "one per token"),
        (dict(rlhf_type="grpo", dynamic_sample=True), "in search of a reward"),
        (dict(rlhf_type="grpo", teacher_kl_coef=0), "--teacher_kl_coef 0"),
        (dict(rlhf_type="grpo", teacher_model=None), "needs a reward"),
        (dict(rlhf_type="grpo", teacher_model=None, num_generations=1), "at least 2"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        parse_job(RLHFArguments, GKD | options)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "a", "teacher_prompt": "b"}, {}, r"jsonl:1: there is no reply.*--lmbda 1"),
        ({"question": "a", "teacher_prompt": ["b"]}, dict(lmbda=1), r"jsonl:1: column 'teacher_prompt' must hold text"),
        ({"question": "a", "teacher_prompt": ""}, dict(lmbda=1), "its own teacher"),
        ({"question": "a"}, dict(rlhf_type="grpo", teacher_kl_coef=1), "its own teacher"),
        (LESSONS[0], dict(multi_turn_scheduler="gym_scheduler"), "cannot have a teacher_prompt"),
        (
            LESSONS[0],
            dict(rlhf_type="grpo", reward_funcs="format", num_generations=2, use_liger_loss=True),
            "per token",
        ),
    ],
)
def test_rows_that_cannot_teach_are_refused_before_the_weights_load(model_dir, tmp_path, row, options, message):
    with pytest.raises(UserError, match=message):
        prepared(gkd(model_dir, tmp_path, [row] * 8, **options))


def test_a_student_that_is_its_teacher_gets_a_warning(model_dir, tmp_path, caplog):
    prepared(gkd(model_dir, tmp_path, [{"question": "a"}] * 8, teacher_model=model_dir, lmbda=1))
    assert "starts out as its teacher" in caplog.text


def test_a_runs_folder_names_a_teacher_and_an_adapter_is_told_from_a_model(model_dir, tmp_path):
    run, adapter = tmp_path / "run", save_adapter(model_dir, tmp_path / "run" / "last")
    job = gkd(model_dir, tmp_path / "next", teacher_model=model_dir, teacher_adapters=[str(run)])
    assert prepared(job).args.distillation.teacher_adapters == (adapter,)
    with pytest.raises(UserError, match=f"Give --teacher_model {model_dir} --teacher_adapters {adapter}"):
        prepared(job | dict(teacher_model=run, teacher_adapters=[]))


@pytest.mark.parametrize("column", ["teacher_prompt", "Teacher_Prompt "])
def test_the_teachers_prompt_replaces_the_last_user_message(model_dir, tmp_path, column):
    turns = zip(["system", "user", "assistant", "user", "assistant"], "sabcd", strict=True)
    row = {"messages": [{"role": role, "content": text} for role, text in turns], column: "hint"}
    prompt, tokenizer = prepared(gkd(model_dir, tmp_path, [row] * 8)).prompts[0], make_tokenizer()
    shared = "<s>system: s</s>user: a</s>assistant: b</s>user: "
    assert tokenizer.decode(list(prompt.token_ids)) == shared + "c</s>assistant: "
    assert tokenizer.decode(list(prompt.teacher_ids)) == shared + "hint</s>assistant: "
    assert prompt.reply_ids == (tokenizer.convert_tokens_to_ids("d"), EOS)


def test_a_prompt_that_the_teacher_cannot_hold_is_dropped_and_counted(model_dir, tmp_path):
    teacher = save_model(tmp_path / "teacher", max_position_embeddings=128)
    rows = [*LESSONS, LESSONS[0] | {"teacher_prompt": "x" * 110}, LESSONS[0] | {"question": "x" * 110}]
    prompts = prepared(gkd(model_dir, tmp_path, rows, teacher_model=teacher)).prompts
    assert (len(prompts), prompts.dropped) == (len(LESSONS), 2)


def test_a_teacher_that_cannot_read_the_students_tokens_is_refused(model_dir, tmp_path):
    wide = save_model(tmp_path / "wide", vocab_size=VOCAB + 4)
    with pytest.raises(UserError, match="260 rows in its vocabulary and the student 264"):
        prepared(gkd(wide, tmp_path, teacher_model=model_dir))
    path = tmp_path / "wide" / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    with pytest.raises(UserError, match="another tokenizer"):
        prepared(gkd(model_dir, tmp_path, teacher_model=wide))
