"""What is optimised: the policy term, the terms around it, and how rewards become advantages."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args

from rlft.arguments.fields import Arguments, option
from rlft.objectives import OBJECTIVES

LIGER_OBJECTIVES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
CISPO_CAP = 5.0

RolloutMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
CORRECTED = {"rollout_importance_sampling_mode": get_args(RolloutMode)}


def _its_readers(name: str) -> dict[str, tuple[str, ...]]:
    readers = (kind for kind, objective in OBJECTIVES.items() if objective.options is None or name in objective.options)
    return {"loss_type": tuple(readers)}


_parameter = partial(option, only_if=_its_readers)  # of some objectives, which may be a plugin's


class ObjectiveArguments(Arguments):
    """Objective"""

    loss_type: str = option("grpo", f"The objective: {', '.join(OBJECTIVES)}, or one that a plugin registers.")
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = _parameter(
        "token",
        "One importance ratio per token, one per completion (GSPO), or the latter with each token's own gradient.",
    )
    epsilon: float = _parameter(0.2, "Clip the ratio below at 1 - epsilon.", at_least=0, aliases=("epsilon_low",))
    epsilon_high: float | None = _parameter(
        None,
        "Clip the ratio above at 1 + epsilon_high. Default: epsilon. For cispo it is the cap itself, by default 5.",
        at_least=0,
    )
    delta: float | None = _parameter(None, "Cap the ratio where the advantage is negative too.", above=1)
    tau_pos: float = _parameter(
        1.0, "Steepness of sapo's gate for positive advantages.", above=0, aliases=("sapo_temperature_pos",)
    )
    tau_neg: float = _parameter(
        1.05, "Steepness of sapo's gate for other advantages.", above=0, aliases=("sapo_temperature_neg",)
    )
    vespo_k_pos: float = _parameter(2.0, "vespo's power for advantages from 0 up.")
    vespo_k_neg: float = _parameter(3.0, "vespo's power for negative advantages.")
    vespo_lambda_pos: float = _parameter(3.0, "vespo's decay for advantages from 0 up.", at_least=1e-4)
    vespo_lambda_neg: float = _parameter(2.0, "vespo's decay for negative advantages.", at_least=1e-4)

    beta: float = option(
        0.04,
        "Weight of the KL term; 0 needs no reference model. In gkd, 0 is the forward KL, 1 the reverse; default 0.5.",
        at_least=0,
    )
    use_bias_correction_kl: bool = option(False, "Weight each token's KL term by its importance ratio.")
    kl_in_reward: bool | None = option(
        None, "Take the KL term off the reward instead of adding it to the loss. Default: unless the estimator is grpo."
    )

    rollout_importance_sampling_mode: Literal[RolloutMode, "none"] | None = option(
        "token_truncate",
        "Correct for the gap between sampler and trainer. A completion's ratio is the geometric mean of its tokens'.",
    )
    vllm_importance_sampling_mode: RolloutMode | None = option(
        None, "TRL's form of that correction, in its place: a completion's ratio is the product of its tokens'."
    )
    rollout_importance_sampling_threshold: float = option(
        2.0,
        "Truncate or mask rollout ratios above this.",
        above=0,
        aliases=("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"),
        only_if=CORRECTED,
    )
    vllm_importance_sampling_clip_min: float = option(
        0.0, "Truncate or mask rollout ratios below this.", at_least=0, only_if=CORRECTED
    )
    off_policy_sequence_mask_delta: float | None = option(
        None,
        "Drop the policy term of a completion with a negative advantage whose mean log-prob has fallen by more.",
        at_least=0,
        aliases=("off_policy_mask_threshold",),
    )
    top_entropy_quantile: float = option(
        1.0, "Keep the policy term of this share of a step's tokens, those of highest entropy.", above=0, at_most=1
    )
    entropy_coef: float = option(0.0, "Weight of the bonus for mean token entropy.")
    overlong_filter: bool = option(
        False, "Leave completions that were cut short out of the loss.", aliases=("mask_truncated_completions",)
    )

    advantage_estimator: Literal["grpo", "rloo", "reinforce_plus_plus"] = option(
        "grpo", "How a reward is compared with the others of its group."
    )
    scale_rewards: Literal["group", "batch", "none", "gdpo"] | None = option(
        None, "Whose spread divides the advantages. Default: group; none for rloo; batch for reinforce_plus_plus."
    )
    use_liger_loss: bool = option(False, "Compute the loss with Liger's kernel instead of rlft's, as a cross-check.")

    @property
    def upper_epsilon(self) -> float:
        if self.epsilon_high is not None:
            return self.epsilon_high
        return CISPO_CAP if self.loss_type == "cispo" else self.epsilon

    @property
    def reward_scaling(self) -> str:
        defaults = {"grpo": "group", "rloo": "none", "reinforce_plus_plus": "batch"}
        return self.scale_rewards or defaults[self.advantage_estimator]

    @property
    def kl_in_advantage(self) -> bool:
        wanted = self.advantage_estimator != "grpo" if self.kl_in_reward is None else self.kl_in_reward
        return wanted and self.beta != 0

    @property
    def kl_in_loss(self) -> bool:
        return self.beta != 0 and not self.kl_in_advantage

    @property
    def needs_advantage(self) -> bool:
        """Whether a completion with no advantage has no gradient."""
        return OBJECTIVES[self.loss_type].needs_advantage and not self.kl_in_loss and self.entropy_coef == 0

    @property
    def rollout_correction(self) -> str | None:
        """The mode in force, from either option, or None when the correction is off."""
        mode = self.vllm_importance_sampling_mode or self.rollout_importance_sampling_mode
        return None if mode == "none" else mode

    def problems(self) -> Iterator[str]:
        yield from self._rollout_problems()
        if self.scale_rewards == "gdpo" and self.advantage_estimator != "grpo":
            yield f"--scale_rewards gdpo has its own baseline. Drop --advantage_estimator {self.advantage_estimator}."
        if self.scale_rewards == "gdpo" and self.kl_in_reward:
            yield "--scale_rewards gdpo scales each reward by itself, so it has no total for --kl_in_reward. Drop one."
        if self.use_bias_correction_kl and self.kl_in_advantage:
            yield "--use_bias_correction_kl acts on a KL term in the loss. Drop it, or give --kl_in_reward false."
        if self.use_liger_loss:
            for feature in self._beyond_liger():
                yield f"--use_liger_loss cannot compute {feature}. Drop --use_liger_loss: rlft's own loss can."

    def notices(self) -> Iterator[str]:
        if self.loss_type == "cispo" and self.upper_epsilon < 1:
            yield f"cispo caps the ratio at --epsilon_high itself, so {self.upper_epsilon} caps nearly every token."
        if self.beta == 0 and (self.use_bias_correction_kl or self.kl_in_reward):
            yield "--use_bias_correction_kl and --kl_in_reward have no effect here: they need --beta above 0."

    def _rollout_problems(self) -> Iterator[str]:
        mode = self.rollout_correction
        if self.vllm_importance_sampling_mode and self.rollout_importance_sampling_mode != "token_truncate":
            yield "Give --rollout_importance_sampling_mode or --vllm_importance_sampling_mode, not both."
        if self.vllm_importance_sampling_clip_min >= self.rollout_importance_sampling_threshold:
            yield "--vllm_importance_sampling_clip_min must be below --rollout_importance_sampling_threshold."
        if self.loss_type == "vespo" and mode and mode.startswith("sequence"):
            yield f"--loss_type vespo forms its own ratio per completion. Give a token_* rollout mode, not {mode}."

    def _beyond_liger(self) -> Iterator[str]:
        per_row = self.importance_sampling_level == "sequence"
        features = {
            f"--loss_type {self.loss_type}": self.loss_type not in LIGER_OBJECTIVES,
            "--importance_sampling_level sequence_token": self.importance_sampling_level == "sequence_token",
            f"--importance_sampling_level sequence with --loss_type {self.loss_type}": per_row
            and self.loss_type in ("cispo", "sapo", "vespo"),
            "--use_bias_correction_kl with --importance_sampling_level sequence": per_row
            and self.use_bias_correction_kl,
            "the token_mask rollout mode with --loss_type vespo": self.loss_type == "vespo"
            and self.rollout_correction == "token_mask",
            "--off_policy_sequence_mask_delta": self.off_policy_sequence_mask_delta is not None,
            "--top_entropy_quantile": self.top_entropy_quantile < 1,
            "--entropy_coef": self.entropy_coef != 0,
        }
        return (feature for feature, used in features.items() if used)
