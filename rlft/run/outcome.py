"""What a run's evaluations say: which checkpoint is the best, and whether it beats the start."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlft.checkpoints.saved import checkpoints_in


@dataclass(frozen=True)
class Evaluation:
    """What the held-out rows showed at one step."""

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


def comparable(evaluations: Sequence[Evaluation], since: int) -> list[Evaluation]:
    """Those on the newest one's rows and rewards, either of which a resume may change. The rows changed at `since`."""

    def basis(evaluation: Evaluation) -> tuple[bool, set[str]]:
        means = {name for name in evaluation.metrics if name.startswith("eval_rewards/") and name.endswith("/mean")}
        return evaluation.step >= since, means

    return [each for each in evaluations if basis(each) == basis(evaluations[-1])]


def best_of(folder: Path, evaluations: Sequence[Evaluation]) -> Evaluation | None:
    """Of those whose checkpoint is in the folder."""
    steps = checkpoints_in(folder)
    saved = (each for each in evaluations if each.step in steps and not math.isnan(each.merit))
    return max(saved, key=lambda each: (each.merit, each.step), default=None)


def setback(start: Evaluation, best: Evaluation) -> str | None:
    if not best.merit < start.merit:
        return None
    name, value = next(iter(best.headlines.items()))
    return (
        f"Training made the model worse. Even the best checkpoint, checkpoint-{best.step}, has a held-out {name} of "
        f"{value:.4g}, against {start.headlines[name]:.4g} at step {start.step}."
    )


def forget_replies(evaluations: Sequence[Evaluation], since: int) -> None:
    """Only the two that the summary compares keep theirs, since every checkpoint holds them."""
    compared = comparable(evaluations, since)
    for each in evaluations:
        if each.step not in (compared[0].step, compared[-1].step):
            each.replies.clear()


def summary(checkpoint: Path, evaluations: Sequence[Evaluation], since: int, was_finished: bool) -> str:
    """What a run prints at its end. `checkpoint` is its last."""
    compared = comparable(evaluations, since)
    lines = [*_scores(compared[0], compared[-1]), *_sample(compared[0], compared[-1])] if compared else []
    if len(compared) < len(evaluations):
        lines.append(f"Evaluations before step {compared[0].step} had other rows or rewards, and are not compared.")
    if best := best_of(checkpoint.parent, compared):
        lines.append(setback(compared[0], best) or f"The best checkpoint is checkpoint-{best.step}.")
    finished = f"The run had already finished, so nothing was trained. Its model is in {checkpoint}"
    return "\n".join(["", *lines, finished if was_finished else f"Model saved in {checkpoint}"])


def _scores(first: Evaluation, last: Evaluation) -> Iterator[str]:
    for name in last.headlines:
        ends = {each.step: each.headlines[name] for each in (first, last) if name in each.headlines}
        yield f"Held-out {name}: {', '.join(f'{score:.3f} at step {step}' for step, score in ends.items())}"


def _sample(first: Evaluation, last: Evaluation) -> list[str]:
    """The first reply that changed. Both were sampled with the same seeds."""
    if first is last or not last.replies:
        return []
    earlier = first.replies or [[first.prompt, first.reply]]  # rlft 0.1 kept only one
    pairs = [
        (prompt, before, after)
        for (_, *befores), (prompt, *afters) in zip(earlier, last.replies, strict=False)
        for before, after in zip(befores, afters, strict=False)
    ]
    prompt, before, after = next((pair for pair in pairs if pair[1] != pair[2]), pairs[0])
    ending = (
        f"After:  {after}" if after != before else f"None of the {len(pairs):,} replies that were compared changed."
    )
    return [f"Prompt: {prompt}", f"Before: {before}", ending]
