"""Score the policy on held-out prompts."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from rlft.arguments.rlhf import RLHFArguments
from rlft.data.prompt import Prompt
from rlft.trainer.experience import Experience
from rlft.trainer.groups import Group, group_metrics, make_groups
from rlft.trainer.rows import Row
from rlft.trainer.sampler import Draw, Sampler

PROMPTS_PER_DRAW = 512  # per rank
KEPT_CHARS = 2**22  # of replies, among which the summary looks for one that changed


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


def draw_held_out(
    sampler: Sampler, prompts: Sequence[Prompt], size: int, seed: int, step: int, stride: int = PROMPTS_PER_DRAW
) -> Iterator[tuple[Draw, list[Group]]]:
    """Every evaluation and `rlft infer` use the same random streams, so two of them differ only by the weights."""
    stride *= sampler.mesh.size
    for start in range(0, len(prompts), stride):
        draw = sampler.draw(prompts[start : start + stride], size, f"{seed}/eval", start, step)
        yield draw, make_groups(draw, sampler.verdicts(draw), sampler.rewards)


def evaluate(args: RLHFArguments, prompts: Sequence[Prompt], experience: Experience, step: int) -> Evaluation:
    size = args.evaluation.num_generations_eval
    assert size is not None
    sampler, teacher = experience.sampler, experience.teacher
    groups: list[Group] = []
    rows: list[Row] = []
    for draw, scored in draw_held_out(sampler, prompts, size, args.optimization.seed, step):
        groups += scored
        rows += experience.rows_of(draw) if teacher else []
    metrics = group_metrics(groups, sampler.rewards.names)
    if teacher:
        with sampler.stopwatch.time("score"):
            metrics["divergence"] = teacher.mean_divergence(rows)
    metrics["runtime"] = sum(sampler.stopwatch.take().values())
    named = {f"eval_{name}": value for name, value in metrics.items()}
    replies = [[str(group.prompt.messages[-1]["content"]), *group.texts] for group in groups]
    kept = bisect(list(accumulate(sum(map(len, texts)) for texts in replies)), KEPT_CHARS) or 1
    return Evaluation(step, named, replies[0][0], replies[0][1], replies[:kept])
