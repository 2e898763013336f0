"""The cheap part of a job that learns from written replies: everything that can fail before the weights are loaded."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from rlft.arguments.offline import OfflineArguments
from rlft.checkpoints.resuming import resume_source
from rlft.console import as_text, log_to_terminal
from rlft.data.examples import UNTRAINED, Encoder, Examples, load_examples
from rlft.data.template import Template
from rlft.model.loading import find_device, load_config, load_tokenizer, stop_token_ids
from rlft.pipelines.held_out import check_unrecorded, past_of
from rlft.pipelines.prompting import context_length
from rlft.pipelines.training import describe_data
from rlft.run.checkpoint import Course
from rlft.run.dashboards import check_dashboards
from rlft.run.sameness import check_source, examples_digest
from rlft.run.schedule import OfflineSchedule
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OfflineJob:
    args: Any
    device: torch.device
    tokenizer: Any
    max_length: int
    rows: Examples
    held_out: Examples | None
    course: Course


def prepare_offline(args: OfflineArguments) -> OfflineJob | None:
    """Returns None after a dry run."""
    log_to_terminal()
    job = _read(args) if args.dry_run else Mesh.prepared(lambda: _read(args), args.distributed.ddp_timeout)
    plan = f"Plan:    {args.method}, {job.course.schedule.total_steps:,} steps of {args.step_rows} rows"
    logger.info("%s\n%s", describe_data("rows", job.rows, job.held_out, job.max_length), plan)
    if not args.dry_run:
        return job
    for example in job.rows[0]:
        for name, value in example.items():
            shown = job.tokenizer.decode([i for i in value if i != UNTRAINED]) if isinstance(value, list) else value
            print(as_text(f"{name.removesuffix('_ids')}: {shown!r}"))
    return None


def _read(args: OfflineArguments) -> OfflineJob:
    check_dashboards(args.output)
    device, context, tokenizer = find_device(), context_length(load_config(args.model)), load_tokenizer(args.model)
    limit, every_turn = min(context, args.data.max_length or context), getattr(args, "loss_scale", None) == "default"
    encoder = Encoder(Template(args.data, tokenizer), stop_token_ids(args.model, tokenizer), limit, every_turn)
    source = resume_source(args)
    past = past_of(args.data, args.model, tokenizer, source)
    rows, held_out = load_examples(args.data, encoder, getattr(encoder, args.method), past)
    course = Course(examples_digest(rows, args.data), rows.split, OfflineSchedule(args, len(rows)), source)
    if source:
        check_source(source, course.schedule, course.digest)
        check_unrecorded(args.data, source, past, course.digest)
    return OfflineJob(args, device, tokenizer, limit, rows, held_out, course)
