"""Families with Mamba layers, whose kernels read out_proj's weight directly, so that peft refuses to adapt it."""

from rlft.model.families.family import Family


class Mamba(Family):
    model_types = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
    unadapted = ("out_proj",)
