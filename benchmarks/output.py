"""What the benchmarks print: a line for each result, and with --json one object at the end."""

import argparse
import json
import sys

import torch


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object as the last line")
    return parser


def say(args: argparse.Namespace, line: str) -> None:
    print(line, file=sys.stderr if args.json else sys.stdout, flush=True)


def hardware() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"


def conclude(args: argparse.Namespace, **findings: object) -> None:
    if args.json:
        print(json.dumps({"options": vars(args), "hardware": hardware(), **findings}, default=str))


def compare(args: argparse.Namespace, name: str, ours: dict, theirs: dict, target: float | None, remark: str) -> dict:
    """Say how rlft and TRL did on one case, and return that."""
    ratio = theirs["seconds"] / ours["seconds"]
    sides = (f"{side['seconds']:5.2f} s {side['peak_gib']:4.1f} GiB" for side in (ours, theirs))
    say(args, f"{name:13} rlft {'   TRL '.join(sides)}   {ratio:4.2f} x (target {target or '-'})   {remark}")
    return {"rlft": ours, "trl": theirs, "ratio": ratio, "target": target}
