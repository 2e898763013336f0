"""Phi and Phi-3, which rotate part of each head and join their projections."""

from rlft.model.families.family import Family


class Phi(Family):
    model_types = ("phi", "phi3")
    packs = True
