"""Grades a reply against a gold answer: drops the reasoning, finds the final answer, and compares it by kind."""

from rlft.rewards.answers.checker import CHECK_SECONDS, AnswerChecker
from rlft.rewards.answers.kinds import Gold, gold_answers

__all__ = ["CHECK_SECONDS", "AnswerChecker", "Gold", "gold_answers"]
