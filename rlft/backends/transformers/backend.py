"""Load the models, spread them over the ranks, and run them on each rank's share of the samples."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from rlft.backends.backend import Loss, MicroBatch, Outputs, Role
from rlft.backends.splitting import rank_shares
from rlft.backends.transformers.micro_batches import MicroBatcher
from rlft.backends.transformers.optimizer import Optimizer
from rlft.backends.transformers.reference import Reference, make_reference
from rlft.backends.transformers.state import ModelState, ModelWeights
from rlft.backends.transformers.teacher import load_teacher
from rlft.checkpoints.saved import Saved
from rlft.data.sample import Sample
from rlft.engines.engine import Weights
from rlft.errors import UserError
from rlft.loss import LossOutput, States
from rlft.model.checkpointing import Checkpointing
from rlft.model.loading import load_model
from rlft.model.lora import TRAINED, causal_lm, make_trainable
from rlft.model.policy import Policy, Reader
from rlft.model.sharding import reshard, shard, staged
from rlft.run.checkpoint import Saveable
from rlft.runtime.mesh import Mesh
from rlft.runtime.transfer import deal, hand_back

logger = logging.getLogger(__name__)
T = TypeVar("T")
Results = list[tuple[list[Sample], LossOutput]]  # of each micro-batch


class TransformersBackend:
    def __init__(self, args: Any, tokenizer: Any, mesh: Mesh, source: Saved | None, has_teacher: bool = False) -> None:
        """`args` is the job of `rlhf` or of `sft`."""
        self.args, self.mesh = args, mesh
        model, self.reference = staged(mesh, partial(self._load, source))
        self._spread(model)
        self.policies = {"policy": (policy := self._policy(model, TRAINED, model))}
        self.optimizer = Optimizer(model.parameters(), args.optimization, mesh, policy.dtype)
        if self.reference:
            self.policies["reference"] = self._policy(self.reference.model, self.reference.adapter, model)
        if has_teacher:
            self.policies["teacher"] = self._policy(*staged(mesh, partial(load_teacher, args, model)), model)
            self.policies["teacher"].narrow_to(policy)
        self.batchers: dict[tuple[Role, bool], MicroBatcher] = {}
        self.weights: Weights = ModelWeights(model, self.optimizer)
        teacher = self.policies["teacher"].model if has_teacher else None
        self.state: Saveable = ModelState(model, tokenizer, self.optimizer, self.reference, teacher)
        self.softcap = policy.output_layer.softcap
        trained = f"{sum(each.numel() for each in self.optimizer.parameters):,} weights trained"
        path = [args.tuner.tuner_type, "packed" if policy.packed else "padded", *["fused layers"] * policy.fused]
        dtype = str(policy.dtype).removeprefix("torch.")
        logger.info("Model:   %s, %s, %s (%s)", args.model.model, dtype, trained, ", ".join(path))

    def forward(self, samples: Sequence[Sample], loss: Loss, role: Role = "policy") -> Outputs:
        policy = self.policies[role]
        samples = [sample.for_teacher() for sample in samples] if role == "teacher" else samples
        share, spare = self._share(samples, policy)

        def work(batches: list[list[Sample]], idle: int, _: Checkpointing) -> Results:
            results = [(each, policy.read(each, self._reader(each, loss))) for each in batches + [spare] * idle]
            return results[: len(batches)]

        return self._outputs(samples, share, self._batcher(role, loss).run(list(share), work, training=False))

    def forward_backward(self, samples: Sequence[Sample], loss: Loss, meanwhile: Callable[[], None]) -> Outputs:
        policy, optimizer = self.policies["policy"], self.optimizer
        share, spare = self._share(samples, policy)

        def work(batches: list[list[Sample]], idle: int, checkpointing: Checkpointing) -> Results:
            optimizer.zero_grad()
            learn = partial(policy.learn, checkpointing=checkpointing, sums=optimizer.sums)
            results = [(b, learn(b, self._reader(b, loss), loss_scale=optimizer.loss_scale)) for b in batches]
            for _ in range(idle):
                learn(spare, self._reader(spare, loss), loss_scale=0.0)
            return results

        while True:
            results = self._batcher("policy", loss).run(list(share), work, training=True)
            meanwhile()
            if math.isfinite(norm := optimizer.finish_gradient()) or not optimizer.lower_loss_scale():
                return self._outputs(samples, share, results, norm)

    def step(self, learning_rate: float, grad_norm: float) -> None:
        self.optimizer.step(learning_rate, grad_norm)

    def move_reference(self, share: float) -> None:
        assert self.reference
        self.reference.move_toward_policy(share)

    def _share(self, samples: Sequence[Sample], policy: Policy) -> tuple[dict[Sample, Sample], list[Sample]]:
        """This rank's samples, whole, each with its outline. And under FSDP2 one to run while it only keeps in step."""
        samples, mesh = [sample for sample in samples if sample.loss_tokens], self.mesh
        shares = rank_shares(samples, policy.packed, mesh.size)
        spare = sorted(samples, key=len)[:1] if mesh.layout.sharded else []
        whole, count = deal(mesh, [share + spare for share in shares]), len(shares[mesh.rank])
        return dict(zip(whole[:count], shares[mesh.rank], strict=True)), whole[count:]

    def _batcher(self, role: Role, loss: Loss) -> MicroBatcher:
        if (key := (role, loss.reads_teacher)) not in self.batchers:
            teacher = self.policies["teacher"] if loss.reads_teacher else None
            self.batchers[key] = MicroBatcher(self.policies[role], teacher, self.args.performance, self.optimizer)
        return self.batchers[key]

    def _reader(self, samples: list[Sample], loss: Loss) -> Reader[LossOutput]:
        """Runs the teacher first, if the loss reads it."""
        teacher = None
        if loss.reads_teacher:
            views = [sample.for_teacher() for sample in samples]
            teacher = self.policies["teacher"].read(views, lambda hidden, head, _: States(hidden, head))
        return lambda hidden, head, targets: loss.of(MicroBatch(samples, States(hidden, head), targets, teacher))

    def _outputs(
        self, samples: Sequence[Sample], share: dict[Sample, Sample], results: Results, norm: float = 0.0
    ) -> Outputs:
        computed, own = dict[Sample, np.ndarray](), []
        for batch, output in results:
            scores = torch.stack([output.logprobs, output.entropy], 1).cpu().split([s.loss_tokens for s in batch])
            computed |= {share[sample]: values.numpy() for sample, values in zip(batch, scores, strict=True)}
            own.append({name: value.item() for name, value in {"loss": output.loss, **output.metrics}.items()})
        sums: dict[str, float] = defaultdict(float, loss=0.0)
        for entry in self.mesh.gather(own):
            for name, value in entry.items():
                sums[name] += value
        tokens, held = sum(sample.loss_tokens for sample in samples), hand_back(self.mesh, samples, computed)
        pairs = [held.get(sample, np.empty((0, 2), np.float32)).T.copy() for sample in samples]
        metrics = {name: value if name == "loss" else value / tokens for name, value in sums.items()}
        return Outputs([pair[0] for pair in pairs], [pair[1] for pair in pairs], metrics, norm)

    def _load(self, source: Saved | None, device: torch.device) -> tuple[nn.Module, Reference | None]:
        args = self.args
        model = make_trainable(load_model(args.model, device), args.tuner, args.optimization.seed, source)
        return model, make_reference(args, model, device) if args.needs_reference else None

    def _spread(self, model: nn.Module) -> None:
        """NCCL does not notice tensors whose sizes differ between ranks."""
        tensors = [(name, each.shape, each.dtype) for name, each in (*model.named_parameters(), *model.named_buffers())]
        if len(set(self.mesh.gather([zlib.crc32(repr(tensors).encode())]))) > 1:
            raise UserError("The ranks have loaded different models. Every machine needs the same files and versions.")
        if self.mesh.layout.sharded:
            shard(causal_lm(model), self.mesh.layout, self.mesh.device)

    def _policy(self, model: nn.Module, adapter: str | None, trained: nn.Module) -> Policy:
        if model is not trained:
            self._spread(model)
        policy = Policy(model, self.mesh.device, self.args.performance, adapter)
        reshard(model)  # after its start-up check
        return policy
