"""Flags and defaults, against what ms-swift 4.6.0's argument classes give."""

import re
from pathlib import Path

import pytest
import yaml

from rlft.arguments.fields import options_of
from rlft.arguments.parsing import value_of
from rlft.arguments.templates import check_template
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError
from rlft_cli.jobs import arguments_of
from tests.tiny import make_tokenizer
from tests.turns.helpers import chat_template

RECORDED = yaml.safe_load(Path(__file__).with_name("swift_defaults.yaml").read_text())
PAGE = (Path(__file__).parents[2] / "docs/ms-swift.md").read_text()
LISTED = set(re.findall(r"`(\w+)`", PAGE.partition("## Where rlft differs on purpose")[2].partition("\n## ")[0]))
METHODS = ["grpo", "gkd", "sft", "dpo", "kto", "rm"]
JOBS = [f"{method}/{tuner}" for method in METHODS for tuner in ("lora", "full")] + ["infer", "deploy", "export"]
# Written otherwise, to the same effect: one side fills the value in later, or never reads it.
EQUIVALENT = {
    "grpo": {"cosine_max_len", "scale_rewards", "teacher_kl_coef", "num_generations_eval", "loss_scale"},
    "gkd": {"loss_type", "teacher_kl_coef", "num_generations", "num_generations_eval", "loss_scale"},
    "dpo": {"loss_type"},
    "kto": {"gradient_accumulation_steps"},  # twice the rows, half as often
    "deploy": {"vllm_enable_prefix_caching"},
}


def given(method):
    needs = {"grpo": {"reward_funcs": "accuracy"}, "gkd": {"teacher_model": "t"}}.get(method, {})
    data = {"dataset": "d"} | ({} if method == "sft" else {"rlhf_type": method}) if method in METHODS else {}
    return {"model": "m"} | data | needs


def job(method, notices=None, **options):
    written = given(method) | options
    kind = arguments_of("rlhf" if "rlhf_type" in written else method, written)
    return parse_job(kind, written, notify=([] if notices is None else notices).append)


def swifts(name):
    groups = (flags for jobs, flags in RECORDED.items() if {name, name.partition("/")[0]} & set(jobs.split()))
    return {flag: value for flags in groups for flag, value in flags.items()}


def declared(args):
    return {alias: name for name, each in options_of(type(args)).items() for alias in (name, *each.spec.aliases)}


@pytest.mark.parametrize("name", JOBS)
def test_a_default_is_ms_swifts_or_on_the_page_of_differences(name):
    method, _, tuner = name.partition("/")
    chosen = ({"tuner_type": tuner} if tuner else {}) | ({"per_device_train_batch_size": 8} if method == "grpo" else {})
    args = job(method, **chosen)
    names, differing = declared(args), set()
    for flag, theirs in swifts(name).items():
        ours = value_of(args, names[flag]) if flag in names else theirs
        ours, theirs = (list(v) if isinstance(v, tuple) else v for v in (ours, theirs))
        if ours != theirs and not all(v in (None, [], {}) or v is False for v in (ours, theirs)):
            differing.add(flag)
    unread = {"output_dir", "quant_bits", *given(method), *chosen}
    assert differing - unread - EQUIVALENT.get(method, set()) - LISTED == set()


@pytest.mark.parametrize("method", [*METHODS, "infer", "deploy", "export"])
def test_no_flag_is_unknown_or_refused_at_its_default(method):
    names = declared(job(method))
    others = {flag: value for flag, value in swifts(method).items() if flag not in (*names, "response_length")}
    try:
        job(method, **others)
    except UserError as error:
        assert [line for line in str(error).splitlines()[1:] if "It is an option of" not in line] == []
        assert method in ("sft", "dpo", "kto", "rm")


@pytest.mark.parametrize(
    "flag", ["kl_coef=0.1", "log_level=info", "logging_strategy=epoch", "do_eval=true", "galore_rank=4", "gamma=0.9"]
)
def test_a_harmless_flag_gets_a_notice(flag):
    name, value = flag.split("=")
    assert job("grpo", notices := [], **{name: value}) == job("grpo")
    assert len(notices) == 1 and notices[0].startswith(f"Ignoring --{name}: ")


@pytest.mark.parametrize(
    "flag",
    """grpo:use_galore=true grpo:chord_sft_dataset=x grpo:advantage_reweight=rlsd grpo:sdar_loss_coef=1
    grpo:ref_model_revision=v2 grpo:max_epochs=1 sft:neftune_noise_alpha=5 sft:label_smoothing_factor=0.1
    sft:group_by_length=true sft:model_name=Bot sft:lisa_activated_layers=2 dpo:label_smoothing=0.1 dpo:ld_alpha=0.5
    kto:loss_type=apo_zero_unpaired rm:num_labels=2 infer:val_dataset_sample=5 deploy:temperature=0
    export:to_ollama=true""".split(),  # noqa: SIM905
)
def test_a_flag_that_would_change_the_result_is_refused_by_name(flag):
    method, name, value = re.split("[:=]", flag)
    with pytest.raises(UserError, match=f"does not support --{name}: |--{name} is not available"):
        job(method, **{name: value})


def test_older_names_are_translated(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    model = parse_job(arguments_of("infer", {}), {"ckpt_dir": str(tmp_path)}).model
    assert (model.model, model.adapters) == ("base", (str(tmp_path),))
    assert job("grpo", response_length=77).sampling.max_completion_length == 77


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("rows, ranks, step", [(None, 1, 16), (4, 2, 16), (3, 1, 18), (6, 4, 24), (32, 1, 32)])
def test_a_step_accumulates_to_16_rows(method, rows, ranks, step, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", str(ranks))
    assert job(method, per_device_train_batch_size=rows).step_shape["step_rows"] == step
    single = job(method, per_device_train_batch_size=2, gradient_accumulation_steps=1)
    assert single.step_shape["step_rows"] == 2 * ranks


@pytest.mark.parametrize(
    "method, flag, limit",
    [
        ("grpo", "num_generations", "at most 16384"),
        ("grpo", "num_generations_eval", "at most 16384"),
        ("grpo", "num_iterations", "at most 1000"),
        ("grpo", "max_resample_times", "at most 1000"),
        ("sft", "num_train_epochs", "at most 1000000"),
        *[("grpo", flag, "limit of 1,048,576") for flag in ("generation_batch_size", "steps_per_generation")],
        *[
            (method, flag, "limit of 1,048,576")
            for method in ("grpo", "gkd", "sft")
            for flag in ("per_device_train_batch_size", "gradient_accumulation_steps")
        ],
    ],
)
def test_an_absurd_size_is_refused_against_a_limit(method, flag, limit):
    with pytest.raises(UserError, match=limit) as caught:
        job(method, **{flag: 10_000_000})
    assert f"--{flag}" in str(caught.value)


@pytest.mark.parametrize(
    "flag, value, hint",
    [
        ("loss_type", "gspo", "For gspo, give --rlhf_type grpo --importance_sampling_level sequence."),
        ("loss_type", "dpo", "For dpo, give --rlhf_type dpo."),
        ("rlhf_type", "dapo", "For dapo, give --rlhf_type grpo --loss_type dapo."),
        ("tuner_type", "qlora", "For qlora, give --tuner_type lora --quant_method bnb."),
        ("loss_type", "gpro", "Did you mean grpo?"),
        ("loss_type", "fipo", "not 'fipo'."),
        ("tuner_type", "dora", "not 'dora'."),
    ],
)
def test_another_method_is_not_taken_for_a_typo(flag, value, hint):
    with pytest.raises(UserError) as caught:
        job("grpo", **{flag: value})
    assert str(caught.value).endswith(hint)


@pytest.mark.parametrize(
    "name, own", [("qwen2_5", "qwen2_5"), ("qwen3", "qwen3"), ("llama3_2", "llama3_1"), ("gpt_oss", "gptoss")]
)
def test_template_may_only_name_the_models_own(name, own):
    check_template(name, make_tokenizer(chat_template(own)))
    for other in make_tokenizer(), make_tokenizer(None):
        with pytest.raises(UserError, match=f"--template {name} is not the model's own"):
            check_template(name, other)
    for other in "default", "qwen3_thinking":
        with pytest.raises(UserError, match=f"--template {other} is"):
            check_template(other, make_tokenizer(chat_template(own)))
