"""Each stage takes the options that act on it, and no others."""

import pytest

from rlft.arguments.fields import options_of
from rlft.arguments.offline import TRAINING_JOBS
from rlft.errors import UserError
from rlft_cli.app import main, read_job


def read(method, *words, **settings):
    command = ["sft"] if method == "sft" else ["rlhf", "--rlhf_type", method]
    return read_job(command[0], [*command[1:], "--model", "m", "--dataset", "d", *words], **settings)


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_defaults_are_ms_swifts(method):
    args = read(method)
    assert (args.method, args.beta, args.optimization.learning_rate) == (method, 0.1, 1e-4)
    assert read(method, "--train_type", "full").optimization.learning_rate == 1e-5


@pytest.mark.parametrize(
    ("method", "words", "message"),
    [
        ("dpo", "--num_generations 4", "--num_generations is not available for dpo. It is an option of grpo"),
        ("dpo", "--log_completions true", "--log_completions is not available for dpo"),
        ("dpo", "--desirable_weight 2", "It is an option of kto"),
        ("dpo", "--adapters a --ref_adapters a", "Drop --ref_adapters"),
        ("dpo", "--loss_type dapo", "--loss_type takes sigmoid"),
        ("dpo", "--label_smoothing 0.1", "not support --label_smoothing"),
        ("sft", "--beta 0.1", "--beta is not available for sft"),
        ("sft", "--batch_devices 2", "--batch_devices is not available for sft"),
        ("sft", "--resume_from_checkpoint nowhere", "there is no such folder"),
        ("sft", "--rlhf_type dpo", "an option of `rlft rlhf`"),
        ("sft", "--packing true", "does not support --packing"),
        ("sft", "--max_steps 0", "would train nothing"),
        ("kto", "--per_device_train_batch_size 1", "at least 2"),
        ("rm", "--adapters a", "rlft export"),
        ("dop", "--reward_funcs accuracy", "Did you mean dpo?"),
        ("grpo", "--reward_funcs accuracy --rpo_alpha 1", "not support --rpo_alpha"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(method, words, message):
    with pytest.raises(UserError) as error:
        read(method, *words.split())
    assert message in str(error.value)


def test_an_option_for_speed_alone_gets_a_notice():
    notices = []
    read("dpo", "--use_liger_kernel", "true", notify=notices.append)
    assert notices == ["--use_liger_kernel has no effect on dpo."]


@pytest.mark.parametrize("method", ["dpo", "kto", "rm"])
def test_help_follows_rlhf_type(method, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["rlhf", "--rlhf_type", method, "--help"])
    words = capsys.readouterr().out.split()
    assert all(f"--{name}" in words for name in options_of(TRAINING_JOBS[method]))
    assert "--num_generations" not in words
