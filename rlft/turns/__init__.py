"""Rollouts of several turns. These are the names that a plugin imports."""

from rlft.turns.gym import Env, GYMScheduler, envs
from rlft.turns.scheduler import MultiTurnScheduler, RolloutInferRequest, multi_turns
from rlft.turns.toolbox import tools

__all__ = ["Env", "GYMScheduler", "MultiTurnScheduler", "RolloutInferRequest", "envs", "multi_turns", "tools"]
