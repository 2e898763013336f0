"""Rewards: the built-in ones, users' own, and how they are run."""

from rlft.rewards.orm import ORM, AsyncORM, orms
from rlft.rewards.scoring import Rewards

__all__ = ["ORM", "AsyncORM", "Rewards", "orms"]
