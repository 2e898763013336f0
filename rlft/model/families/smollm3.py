"""SmolLM3, some of whose layers have no rotary embedding."""

from rlft.model.families.family import Family


class SmolLM3(Family):
    model_types = ("smollm3",)
    packs = fuses = True
