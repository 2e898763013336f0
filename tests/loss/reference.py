"""The loss in float64 with whole logits, one row at a time. It shares no formula with rlft."""

import math
from dataclasses import dataclass, replace

import torch

from rlft.arguments.objective import ObjectiveArguments
from rlft.loss import Head, LossInputs, policy_loss, row_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Case:
    hidden: torch.Tensor
    head: Head
    inputs: LossInputs
    options: ObjectiveArguments
    temperature: float

    def with_inputs(self, **changes):
        return replace(self, inputs=replace(self.inputs, **changes))

    def leaves(self):
        return [
            leaf for leaf in (self.hidden, self.head.weight, self.head.bias) if leaf is not None and leaf.requires_grad
        ]

    def run(self, upstream=1.0):
        output = policy_loss(self.hidden, self.head, self.inputs, self.options, self.temperature)
        return output, torch.autograd.grad(output.loss * upstream, self.leaves())


def make_case(
    lengths=(5, 0, 9, 1), *, width=24, vocab=70, dtype=torch.float32, backend="auto", bias=False, scale=1.0,
    softcap=None, temperature=0.9, spread=2.0, frozen=False, on_policy=False, seed=0, **options,
):  # fmt: skip
    """Logits with standard deviation `spread`, and old, reference and sampler log-probs around the policy's."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    options, lengths, count = ObjectiveArguments(**options), list(lengths), sum(lengths)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, device=DEVICE)

    hidden = normal(count, width).to(dtype).requires_grad_()
    weight = (normal(vocab, width) * spread / width**0.5).to(dtype).requires_grad_(not frozen)
    head = Head(weight, normal(vocab).to(dtype).requires_grad_(not frozen) if bias else None, scale, softcap, backend)
    targets = torch.randint(vocab, (count,), generator=generator, device=DEVICE)
    with torch.no_grad():
        logprobs, entropy = reference_scores(hidden, head, targets, temperature)
    old = logprobs.float() + (0 if on_policy else 0.3 * normal(count))
    inputs = LossInputs(
        targets,
        lengths,
        advantages=normal(len(lengths)),
        row_weights=torch.tensor(row_weights(options, lengths, 2, 16), device=DEVICE),
        old_logprobs=None if on_policy else old,
        ref_logprobs=logprobs.float() + 0.3 * normal(count),
        rollout_logprobs=old + 0.5 * normal(count),
        entropy_mask=entropy > entropy.median() if options.top_entropy_quantile < 1 else None,
        entropy_weight=options.entropy_coef / max(count, 1),
    )
    return Case(hidden, head, inputs, options, temperature)


def reference_scores(hidden, head, targets, temperature):
    logits = hidden.double() @ head.weight.double().T
    logits = head.scale * (logits if head.bias is None else logits + head.bias.double())
    if head.softcap is not None:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    logprobs = torch.log_softmax(logits / temperature, 1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs.clamp(min=-1e300)).sum(1)


def rollout_weight(gap, options):
    low, high = options.vllm_importance_sampling_clip_min, options.rollout_importance_sampling_threshold
    tokens, product, geometric = gap.exp(), gap.sum().exp(), gap.mean().exp()

    def inside(ratio):
        return (low <= ratio) & (ratio <= high)

    if options.vllm_importance_sampling_mode:
        mode, by_row = options.vllm_importance_sampling_mode, (product.clamp(low, high), product * inside(product))
    else:
        mode, by_row = (
            options.rollout_importance_sampling_mode,
            (geometric.clamp(low, high), tokens * inside(geometric)),
        )
    weights = {
        "token_truncate": tokens.clamp(low, high),
        "token_mask": tokens * inside(tokens),
        "sequence_truncate": by_row[0],
        "sequence_mask": by_row[1],
    }
    return weights.get(mode, 1.0) * torch.ones_like(gap)


def policy_term(logprobs, old, advantage, weight, options):
    log_ratio = logprobs - old
    ratio = {
        "token": log_ratio,
        "sequence": log_ratio.mean(),
        "sequence_token": logprobs - logprobs.detach() + log_ratio.mean().detach(),
    }[options.importance_sampling_level].exp()
    if options.loss_type == "cispo":
        return -ratio.detach().clamp(max=options.epsilon_high or 5.0) * advantage * logprobs * weight
    if options.loss_type == "sapo":
        tau = options.tau_pos if advantage > 0 else options.tau_neg
        return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage * weight
    if options.loss_type == "vespo":
        kept = weight > 0
        u = (log_ratio.detach() + weight.log())[kept].sum().clamp(math.log(1e-8), 20)
        sign = "pos" if advantage >= 0 else "neg"
        k, rate = getattr(options, f"vespo_k_{sign}"), getattr(options, f"vespo_lambda_{sign}")
        return -torch.exp(rate + k * u - rate * u.exp()) * advantage * logprobs * kept
    clipped = ratio.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
    return -torch.minimum(ratio.clamp(max=options.delta or math.inf) * advantage, clipped * advantage) * weight


def reference(case):
    """The loss, log-probs, entropy, and the gradients of the case's leaves."""
    inputs, options = case.inputs, case.options

    def double(leaf):
        return None if leaf is None else leaf.detach().double().requires_grad_(leaf.requires_grad)

    case = replace(case, hidden=double(case.hidden))
    case.head = replace(case.head, weight=double(case.head.weight), bias=double(case.head.bias))
    logprobs, entropy = reference_scores(case.hidden, case.head, inputs.targets, case.temperature)
    kept = torch.ones_like(entropy) if inputs.entropy_mask is None else inputs.entropy_mask.double()
    loss = 0 * logprobs.sum() - inputs.entropy_weight * (entropy * kept).sum()
    for row, span in enumerate(torch.arange(len(logprobs), device=DEVICE).split(inputs.lengths)):
        if not len(span):
            continue
        own, advantage = logprobs[span], inputs.advantages[row].double()
        old = own.detach() if inputs.old_logprobs is None else inputs.old_logprobs[span].double()
        sampled = old if inputs.rollout_logprobs is None else inputs.rollout_logprobs[span].double()
        terms = policy_term(own, old, advantage, rollout_weight(old - sampled, options), options) * kept[span]
        limit = options.off_policy_sequence_mask_delta
        if limit is not None and advantage < 0 and (sampled - own).mean() > limit:
            terms = 0 * terms
        if options.beta and not options.kl_in_reward:
            gap = inputs.ref_logprobs[span].double() - own
            terms = terms + options.beta * (gap.exp() - gap - 1) * ((own - old) * options.use_bias_correction_kl).exp()
        loss = loss + inputs.row_weights[row].double() * terms.sum()
    return loss.detach(), logprobs.detach(), entropy.detach(), torch.autograd.grad(loss, case.leaves())


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_gradients_match(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < tolerance


def assert_matches_reference(case, tolerance=None, score_tolerance=5e-5):
    """Log-probs are equally exact in every dtype. Gradients are as exact as their dtype."""
    tolerance = tolerance or {torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}[case.hidden.dtype]
    output, gradients = case.run()
    loss, logprobs, entropy, expected = reference(case)
    torch.testing.assert_close(output.logprobs.double(), logprobs, atol=score_tolerance, rtol=1e-5)
    torch.testing.assert_close(output.entropy.double(), entropy, atol=score_tolerance, rtol=1e-5)
    torch.testing.assert_close(output.loss.detach().double(), loss, atol=score_tolerance, rtol=2 * score_tolerance)
    assert [gradient.dtype for gradient in gradients] == [leaf.dtype for leaf in case.leaves()]
    assert_gradients_match(gradients, expected, tolerance)
