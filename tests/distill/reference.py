"""Distillation written from its definition, on whole distributions."""

import math

import torch


def divergences(student, teacher, beta):
    """Each token's generalised Jensen-Shannon divergence, from log-probs [N, V]."""

    def kl(left, right):
        return torch.nn.functional.kl_div(right, left, reduction="none", log_target=True).sum(1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
