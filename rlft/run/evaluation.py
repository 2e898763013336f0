"""What one evaluation on the held-out rows showed."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Evaluation:
    step: int
    metrics: dict[str, float]
    prompt: str = ""  # the first held-out prompt's last turn, and a reply to it
    reply: str = ""
    replies: list[list[str]] = field(default_factory=list, repr=False)  # each prompt's last turn, then its replies

    @property
    def reward(self) -> float:
        return self.metrics["eval_reward"]

    @property
    def headlines(self) -> dict[str, float]:
        """A run has a reward, a teacher or both, and one on written replies has a loss."""
        found = {
            name: self.metrics[key] for name in ("reward", "divergence") if (key := f"eval_{name}") in self.metrics
        }
        return found or {"loss": self.metrics["eval_loss"]}

    @property
    def merit(self) -> float:
        """What the best checkpoint has most of."""
        name, value = next(iter(self.headlines.items()))
        return value if name == "reward" else -value
