"""Datasets in any common format and layout, as prompts."""

from rlft.data.prompt import Prompt
from rlft.data.prompts import PromptSet, load_prompts

__all__ = ["Prompt", "PromptSet", "load_prompts"]
