"""Rollouts of several turns: with tools, with an ms-swift scheduler, or in a gym environment."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, Self

from rlft.arguments.fields import Arguments, option
from rlft.arguments.grpo import SamplingArguments

GYM_SCHEDULER, GYM_REWARD = "gym_scheduler", "gym_reward"
_LEAST_HISTORY = 8192


class TurnArguments(Arguments):
    """Tools and turns"""

    tools: tuple[str | Callable, ...] = option(
        (), "Functions that the model may call, each as a name from a plugin, module.name or file.py:name."
    )
    tool_timeout: float = option(
        30.0, "Seconds that a tool call may take. The model is then told that it timed out.", above=0, at_most=86_400
    )
    tool_workers: int = option(
        16,
        "The most processes that run tools, started as needed; 0 runs them on threads of the trainer.",
        at_least=0,
        at_most=256,
    )
    multi_turn_scheduler: str | None = option(
        None, "A MultiTurnScheduler that decides what follows each turn: gym_scheduler, or a name from a plugin."
    )
    scheduler_timeout: float = option(
        600.0, "Seconds that one call of a scheduler or an environment may take.", above=0, at_most=86_400
    )
    gym_env: str | None = option(None, "The environment of rows that name none in env_config.")
    use_gym_env: bool | None = option(
        None, "Add the environment's summed reward as the last reward, gym_reward. Default: true with gym_scheduler."
    )
    max_turns: int | None = option(None, "The most replies in an episode. Default: as many as fit.", at_least=1)
    completion_length_limit_scope: Literal["per_round", "total"] = option(
        "per_round", "Whether max_completion_length bounds each reply, or all replies and observations together."
    )
    loss_scale: Literal["default", "last_round"] = option("default", "Train on every reply, or only on the last.")

    @property
    def enabled(self) -> bool:
        return bool(self.tools or self.multi_turn_scheduler)

    def default_max_length(self, sampling: SamplingArguments) -> int | None:
        """Engines are sized for the longest episode, and a model's whole context can be far more than they hold."""
        return max(_LEAST_HISTORY, (self.max_turns or 1) * sampling.max_completion_length) if self.enabled else None

    def with_gym_reward(self, rewards: tuple[str | Callable, ...]) -> tuple[str | Callable, ...]:
        return (*(each for each in rewards if each != GYM_REWARD), GYM_REWARD) if self.use_gym_env else rewards

    def resolved(self) -> Self:
        scheduler = self.multi_turn_scheduler or (GYM_SCHEDULER if self.gym_env else None)
        is_gym = bool(self.gym_env) or scheduler == GYM_SCHEDULER
        use_gym_env = is_gym if self.use_gym_env is None else self.use_gym_env
        return replace(self, multi_turn_scheduler=scheduler, use_gym_env=use_gym_env)

    def problems(self) -> Iterator[str]:
        where = "Give it to `rlft rlhf`, which runs the turns itself even if a server samples."
        if self.tools and self.multi_turn_scheduler:
            yield "--tools and --multi_turn_scheduler (or --gym_env) both decide what follows a turn. Give one of them."
        if self.use_gym_env and not self.multi_turn_scheduler:
            yield f"--use_gym_env needs --gym_env or --multi_turn_scheduler. {where}"
        if (self.max_turns or 1) > 1 and not self.enabled:
            yield f"--max_turns needs --tools, --gym_env or --multi_turn_scheduler. {where}"

    def notices(self) -> Iterator[str]:
        for prefix, needed in ("tool_", "tools"), ("scheduler_", "multi_turn_scheduler"):
            for name in () if getattr(self, needed) else self.changed(prefix):
                yield f"--{name} has no effect here: it needs --{needed}."
