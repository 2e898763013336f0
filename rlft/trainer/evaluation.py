"""Score the policy on held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlft.arguments.rlhf import RLHFArguments
from rlft.data.prompt import Prompt
from rlft.trainer.experience import Experience
from rlft.trainer.groups import Group, group_metrics, make_groups
from rlft.trainer.rows import Row

PROMPTS_PER_DRAW = 512  # per rank


@dataclass(frozen=True)
class Evaluation:
    step: int
    metrics: dict[str, float]
    prompt: str = ""  # the first held-out prompt's last turn, and a reply to it
    reply: str = ""

    @property
    def reward(self) -> float:
        return self.metrics["eval_reward"]

    @property
    def headlines(self) -> dict[str, float]:
        """A run has a reward, a teacher or both, and a stage such as SFT has a loss."""
        found = {
            name: self.metrics[key] for name in ("reward", "divergence") if (key := f"eval_{name}") in self.metrics
        }
        return found or {"loss": self.metrics["eval_loss"]}

    @property
    def merit(self) -> float:
        """What the best checkpoint has most of."""
        name, value = next(iter(self.headlines.items()))
        return value if name == "reward" else -value


def evaluate(args: RLHFArguments, prompts: Sequence[Prompt], experience: Experience, step: int) -> Evaluation:
    """Every evaluation uses the same random streams, so two of them differ only by the weights."""
    size, stream = args.evaluation.num_generations_eval, f"{args.optimization.seed}/eval"
    assert size is not None
    sampler, teacher = experience.sampler, experience.teacher
    groups: list[Group] = []
    rows: list[Row] = []
    stride = PROMPTS_PER_DRAW * sampler.world.size
    for start in range(0, len(prompts), stride):
        batch = [prompts[index] for index in range(start, min(start + stride, len(prompts)))]
        draw = sampler.draw(batch, size, stream, start, step)
        groups += make_groups(draw, sampler.verdicts(draw), sampler.rewards)
        rows += experience.rows_of(draw) if teacher else []
    metrics = group_metrics(groups, sampler.rewards.names)
    if teacher:
        with sampler.stopwatch.time("score"):
            metrics["divergence"] = teacher.mean_divergence(rows)
    metrics["runtime"] = sum(sampler.stopwatch.take().values())
    named = {f"eval_{name}": value for name, value in metrics.items()}
    return Evaluation(step, named, str(groups[0].prompt.messages[-1]["content"]), groups[0].texts[0])
