"""Liger's `LigerFusedLinearGRPOLoss` as a second back end, driven so that its gradient is ours."""

import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlft.loss.head import Head
from rlft.loss.terms import PolicyTerms


def liger_loss(hidden: Tensor, head: Head, terms: PolicyTerms, logprobs: Tensor, temperature: float) -> Tensor:
    """The loss of at least one token. Liger returns no log-probs, and the rollout ratio needs them first."""
    inputs, options = terms.inputs, terms.options
    lengths = [length for length in inputs.lengths if length]

    def padded(values: Tensor | None, fill: float = 0.0) -> Tensor | None:
        return None if values is None else pad_sequence(list(values.split(lengths)), True, fill)

    # Liger normalises over the rows that it is given, and we over the step. So it is made to sum: the row weights ride
    # in its mask, in units that keep its `clamp(min=1)` idle. Only sapo insists on a mean, whose weight is shared.
    tokens = terms.tokens(slice(None), logprobs)
    weights = tokens.rows.spread(inputs.row_weights).to(logprobs.dtype)
    unit = weights.min()
    scale = weights[0] * lengths[0] * len(lengths) if options.loss_type == "sapo" else unit
    loss = LigerFusedLinearGRPOLoss(
        loss_type=options.loss_type if options.loss_type in ("cispo", "sapo", "vespo") else "dapo",
        importance_sampling_level=options.importance_sampling_level,
        beta=options.beta if options.kl_in_loss else 0.0,
        use_ref_model=options.kl_in_loss,
        use_bias_correction_kl=options.use_bias_correction_kl,
        epsilon_low=options.epsilon,
        epsilon_high=options.upper_epsilon,
        delta=options.delta,
        sapo_temperature_pos=options.tau_pos,
        sapo_temperature_neg=options.tau_neg,
        **{name: value for name, value in vars(options).items() if name.startswith("vespo_")},
        temperature=temperature / head.scale,
        chunk_size=len(lengths),
        compiled=False,
    )
    value, _ = loss(
        padded(hidden),
        head.weight,
        padded(inputs.targets),
        padded(weights / unit),
        torch.stack([row[0] for row in tokens.advantages.split(lengths)]),
        bias=head.bias,
        ref_per_token_logps=padded(inputs.ref_logprobs),
        old_per_token_logps=padded(inputs.old_logprobs),
        vllm_is_ratio=padded(tokens.rollout_ratio, 1.0),
        num_items_in_batch=1,
    )
    return value * scale
