"""The stream of rows that optimizer steps consume: sampled, scored, and repeated `num_iterations` times."""

import random
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from rlft.arguments.parsing import notice
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.micro_batches import Passes
from rlft.backends.transformers.teacher import Teacher
from rlft.data.prompt import Prompt
from rlft.engines.engine import Lost
from rlft.errors import UserError
from rlft.run.reporter import Reporter
from rlft.run.schedule import Schedule
from rlft.runtime.workers import in_background
from rlft.trainer.advantages import advantages
from rlft.trainer.groups import Group, completion_records, group_metrics, make_groups
from rlft.trainer.rows import Row
from rlft.trainer.sampler import Draw, Sampler
from rlft.turns.conversation import Trajectory


@dataclass
class Experience:
    """Every rank holds the same stream, so it does not depend on their number."""

    args: RLHFArguments
    prompts: Sequence[Prompt]
    schedule: Schedule
    sampler: Sampler
    policy: Passes
    reference: Passes | None
    teacher: Teacher | None
    reporter: Reporter
    position: int = 0  # prompts drawn so far
    queue: list[Row] = field(default_factory=list)
    # With async_generate: the draws from `position` on, each with the step of the weights that it started from.
    _ahead: list[tuple[Future[Draw], int]] = field(default_factory=list)
    _unlogged: list[tuple[int, list[Group], list[Row]]] = field(default_factory=list)  # each with its step

    def __post_init__(self) -> None:
        self._prompts_at = lru_cache(maxsize=3)(self._read_prompts)

    def take(self, step: int) -> list[Row]:
        """The rows of the optimizer step that follows `step` finished ones."""
        count = self.args.batch.step_rows
        while len(self.queue) < count:
            self.queue += self._next_rows(step) * self.args.grpo.num_iterations
        rows, self.queue = self.queue[:count], self.queue[count:]
        fresh = [row for row in dict.fromkeys(rows) if row.old_logprobs is None]
        if 0 < len(fresh) < len(set(rows)):  # a step that straddles two rollouts is off-policy as a whole
            self._score_old(fresh)
        return rows

    def catch_up(self) -> None:
        """The host's work that no gradient waits for: log the completions, and tokenise the next draw's prompts."""
        self._log_completions()
        with suppress(UserError):  # a bad prompt is reported if its turn comes
            self._prompts_at(self._next_position)

    def remember_policy(self, known: dict[Row, Tensor]) -> None:
        """Before the weights change, give the waiting rows their old log-probs. `known` saves a pass for some."""
        waiting = [row for row in dict.fromkeys(self.queue) if row.old_logprobs is None]
        for row in waiting:
            row.old_logprobs = known.get(row)
        self._score_old([row for row in waiting if row.old_logprobs is None])

    def settle(self, count: int | None = None) -> None:
        """Wait until the draws in the background, or the first `count`, are scored. What a server lost is dropped."""
        for draw, _ in self._ahead[:count]:
            if lost := self.sampler.mesh.together(partial(_finish, draw), alone=True):
                notice(f"{lost} Waiting for it, to send the weights and sample again.")
                self._ahead.clear()

    def close(self) -> None:
        """An engine cannot be closed while it samples. A resumed run samples these draws again."""
        self._log_completions()
        wait([draw for draw, _ in self._ahead])

    def rows_of(self, draw: Draw) -> list[Row]:
        rows = [self._row(draw, index) for index in range(len(draw.completions))]
        return _with_teacher_prompts(rows, draw.prompts)

    def _next_rows(self, step: int) -> list[Row]:
        """GKD takes the dataset's replies for some batches, chosen by the seed and their place in the run."""
        if self.args.rlhf_type != "gkd":
            return self._roll_out(step)
        dice = random.Random(f"{self.args.optimization.seed}/lmbda/{self.position}")
        is_sampled = dice.random() < self.args.distillation.lmbda
        self.reporter.note({"sampled_share": is_sampled})
        if is_sampled:
            return self._roll_out(step)
        prompts = self._prompts_at(self.position)
        self.position += len(prompts)
        replies = [(p, torch.tensor(p.reply_ids)) for p in prompts for _ in range(self.args.grpo.num_generations)]
        rows = [Row(prompt.token_ids, ids, torch.ones_like(ids, dtype=torch.bool)) for prompt, ids in replies]
        return _with_teacher_prompts(rows, prompts)

    def _roll_out(self, step: int) -> list[Row]:
        groups, rows = self._draw_groups(step)
        metrics = group_metrics(groups, self.sampler.rewards.names)
        if self.teacher:  # who teaches such groups too, so they are no cause for a warning
            metrics.pop("frac_reward_zero_std", None)
        self.reporter.note(metrics)
        if self.args.grpo.dynamic_sample:
            groups, rows = self._replace_flat_groups(groups, rows, step)
        kl = None
        if self.args.objective.kl_in_advantage:
            self._score_old(rows)
            kl = torch.stack([(row.old_logprobs - row.ref_logprobs).sum() for row in rows]).double()  # type: ignore[operator]
            self.reporter.note({"kl": kl.sum().item() / max(1, sum(row.loss_tokens for row in rows))})
        scores = torch.cat([group.scores for group in groups])
        weights = torch.tensor(self.sampler.rewards.weights, dtype=scores.dtype)
        values = advantages(scores, weights, self.args.grpo.num_generations, self.args.objective, kl).tolist()
        for row, advantage in zip(rows, values, strict=True):
            row.advantage = advantage
        if self.args.output.log_completions:
            self._unlogged.append((step + 1, groups, rows))
        return rows

    def _log_completions(self) -> None:
        while self._unlogged:
            step, groups, rows = self._unlogged.pop(0)
            texts = {ids: self.sampler.tokenizer.decode(list(ids)) for ids in {row.prompt_ids for row in rows}}
            prompts, values = [texts[row.prompt_ids] for row in rows], [row.advantage for row in rows]
            self.reporter.completions(step, completion_records(groups, prompts, values, self.sampler.rewards.names))

    def _draw_groups(self, step: int) -> tuple[list[Group], list[Row]]:
        draw = self._draw(step)
        rows = self.rows_of(draw)
        if self.reference:  # while the rewards are computed
            for row, logprobs in zip(rows, self._logprobs(self.reference, rows), strict=True):
                row.ref_logprobs = logprobs
        if self.teacher and self.args.rlhf_type == "grpo":
            views = [row.for_teacher() for row in rows]
            for row, logprobs in zip(rows, self._logprobs(self.teacher.alone, views), strict=True):
                row.teacher_logprobs = logprobs
        return make_groups(draw, self.sampler.verdicts(draw), self.sampler.rewards), rows

    def _draw(self, step: int) -> Draw:
        batch, grpo, prompts = self.args.batch, self.args.grpo, self._prompts_at(self.position)
        queued = len(self.queue) + batch.rollout_rows * grpo.num_iterations
        looks_ahead = grpo.async_generate and step + queued // batch.step_rows < self.schedule.total_steps
        # Colocated vLLM takes weights while it samples, so the next draw fills the steps of this one's long tail.
        while looks_ahead and self.args.engine.mode == "colocate" and len(self._ahead) < 2:
            self._start_draw(step)
        with self.sampler.stopwatch.time("rollout"):
            self.settle(1)
        if self._ahead:
            own, started_at = self._ahead.pop(0)
            draw = self.sampler.gather(own.result(), prompts)
        else:
            draw, started_at = self.sampler.draw(prompts, grpo.num_generations, self._stream, self.position, step), step
        if grpo.async_generate:
            self.reporter.note({"rollout/staleness": step - started_at})
        self.position += len(prompts)
        if looks_ahead and not self._ahead:
            self.sampler.mesh.together(draw.own_verdicts, alone=True)  # rewards see one batch at a time
            self._start_draw(step)
        return draw

    def _start_draw(self, step: int) -> None:
        self.sampler.sync()
        position = self._next_position
        request = self._prompts_at(position), self.args.grpo.num_generations, self._stream, position, step
        after = self._ahead[-1][0] if self._ahead else None
        self._ahead.append((in_background(self.sampler.draw_own, *request, after), step))

    @property
    def _next_position(self) -> int:
        return self.position + len(self._ahead) * self.args.batch.prompts_per_rollout

    @property
    def _stream(self) -> str:
        return f"{self.args.optimization.seed}/train"

    def _read_prompts(self, position: int) -> list[Prompt]:
        return [self.prompts[index] for index in self.schedule.prompt_indices(position)]

    def _row(self, draw: Draw, index: int) -> Row:
        completion = draw.completions[index]
        trained = not (self.args.objective.overlong_filter and completion.finish_reason == "length")
        loss_mask = np.full(len(completion.token_ids), trained)  # numpy reads lists several times faster than torch
        prompt_ids = draw.prompts[index // draw.group_size].token_ids
        if isinstance(completion, Trajectory):
            prompt_ids, loss_mask = tuple(completion.prompt_ids), loss_mask & np.array(completion.loss_mask, bool)
        token_ids = torch.from_numpy(np.array(completion.token_ids, np.int64))
        logprobs = torch.from_numpy(np.array(completion.logprobs, np.float32)[loss_mask])
        return Row(prompt_ids, token_ids, torch.from_numpy(loss_mask), rollout_logprobs=logprobs)

    def _replace_flat_groups(self, groups: list[Group], rows: list[Row], step: int) -> tuple[list[Group], list[Row]]:
        """DAPO's dynamic sampling. If the extra draws fall short, groups without spread fill the batch."""
        wanted, size = len(groups), self.args.grpo.num_generations
        for _ in range(self.args.grpo.max_resample_times):
            if sum(group.has_spread for group in groups) >= wanted:
                break
            more_groups, more_rows = self._draw_groups(step)
            groups, rows = groups + more_groups, rows + more_rows
        kept = sorted(range(len(groups)), key=lambda i: not groups[i].has_spread)[:wanted]
        return [groups[i] for i in kept], [row for i in kept for row in rows[i * size : (i + 1) * size]]

    def _score_old(self, rows: list[Row]) -> None:
        for row, logprobs in zip(rows, self._logprobs(self.policy, rows), strict=True):
            row.old_logprobs = logprobs

    def _logprobs(self, passes: Passes, rows: list[Row]) -> list[Tensor]:
        with self.sampler.computing("score"):
            return passes.score(rows, self.args.sampling.temperature)[0] if rows else []


def _finish(draw: Future[Draw]) -> Lost | None:
    try:
        draw.result().own_verdicts()
    except Lost as error:  # on all ranks alike
        return error
    return None


def _with_teacher_prompts(rows: list[Row], prompts: Sequence[Prompt]) -> list[Row]:
    """`rows` holds an equal group for each prompt."""
    ids = [torch.tensor(prompt.teacher_ids) if prompt.teacher_ids else None for prompt in prompts]
    for index, row in enumerate(rows):
        row.teacher_prompt_ids = ids[index * len(prompts) // len(rows)]
    return rows
