"""Rollouts of several turns. These are the names that a plugin imports."""

from rlft.turns.gym import Env, GYMScheduler, envs
from rlft.turns.protocol import RolloutInferRequest
from rlft.turns.scheduler import MultiTurnScheduler, multi_turns
from rlft.turns.toolbox import tools

__all__ = ["Env", "GYMScheduler", "MultiTurnScheduler", "RolloutInferRequest", "envs", "multi_turns", "tools"]
