"""Notice a run that cannot learn: stop it if it is broken, and say what to try if it is stuck."""

import logging
import math
from collections import Counter
from collections.abc import Callable

from rlft.errors import RunError

logger = logging.getLogger(__name__)

PATIENCE = 3  # steps in a row
SYMPTOMS: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "frac_reward_zero_std",
        lambda share: share >= 0.9,
        "Nearly all groups have no reward spread, so they teach nothing. Check that the reward depends on the "
        "completion (see completions.jsonl), then try partial credit, more --num_generations or --dynamic_sample true. "
        "A loss near 0 is normal in GRPO: watch reward and grad_norm.",
    ),
    (
        "completions/clipped_ratio",
        lambda share: share > 0.5,
        "Most completions are cut at --max_completion_length. Raise it, ask for shorter replies, "
        "or add the soft_overlong reward.",
    ),
    (
        "entropy/mean",
        lambda entropy: entropy < 0.02,
        "Entropy has collapsed, so the model explores little. Unless the task is solved, try a lower --learning_rate, "
        "a higher --temperature, --epsilon_high 0.28, or a larger --beta or --entropy_coef.",
    ),
]


class Health:
    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def observe(self, metrics: dict[str, float]) -> None:
        for name, is_bad, advice in SYMPTOMS:
            if name in metrics and self._persists(name, is_bad(metrics[name])) and name not in self._said:
                self._said.add(name)
                logger.warning(advice)

    def allows_step(self, grad_norm: float) -> bool:
        finite = math.isfinite(grad_norm)
        if self._persists("grad_norm", not finite):
            raise RunError(
                f"The gradient was not finite in {PATIENCE} steps in a row; none of them changed the weights. "
                "Look for huge rewards, lower --learning_rate, or use --torch_dtype bfloat16."
            )
        if not finite:
            logger.warning("The gradient is not finite, so this step leaves the weights as they are.")
        return finite

    def _persists(self, name: str, bad: bool) -> bool:
        self._streaks[name] = self._streaks[name] + 1 if bad else 0
        return self._streaks[name] >= PATIENCE
