"""Keeps what a reward logs apart from the fields that rlft logs itself."""

import re

_METRIC = re.compile(
    r"""step | epoch | loss | kl | teacher_kl | divergence | grad_norm | learning_rate | sampled_share | num_turns
    | reward | reward_std | frac_reward_zero_std | rewards/.*/(mean|std|unscored|failures)
    | runtime | (step|elapsed|remaining)_time | memory\(GiB\) | cispo_clip_ratio | eval_.*
    | (completions|clip_ratio|entropy|rollout|rollout_correction|time|tools|vespo)/.*""",
    re.VERBOSE,
)
_COLUMNS = ("step", "group", "prompt", "completion", "rewards", "advantage", "finish_reason")


def metric_name(name: str) -> str:
    """The name under which `log_metric` logs."""
    return f"logged/{name}" if _METRIC.fullmatch(name) else name


def column_name(name: str) -> str:
    """The name under which `log_extra` logs."""
    return f"logged/{name}" if name in _COLUMNS else name
