"""CPU time that `accuracy` takes for integer answers: python -m benchmarks.grading [--against OTHER_CHECKOUT]"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil

STEP = "Each box holds {} pens, so we multiply by the number of boxes and then take away those that were sold.\n"
FORMS = {
    "bare": "{answer}",
    "box": "{steps}So the result is $\\boxed{{{answer}}}$.",
    "tags": "<think>\n{steps}</think>\n<answer>{answer}</answer>",
    "####": "{steps}#### {answer}",
    "sentence": "{steps}The answer is {answer}.",
}


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def measure(batches: int) -> dict[str, float]:
    """Microseconds a completion in the best batch, workers included. Every batch has new gold answers."""
    from rlft.rewards.builtin import Accuracy

    accuracy, rng, results = Accuracy(), random.Random(0), {}
    for name, form in FORMS.items():
        times = []
        for _ in range(3 if name == "sentence" else batches):
            golds = [gold for gold in rng.sample(range(10**6), 64) for _ in range(8)]
            answers = [gold + rng.choice([0, rng.randrange(1, 99)]) for gold in golds]
            replies = [form.format(steps=STEP.format(answer) * 10, answer=answer) for answer in answers]
            cells = list(map(str, golds))
            clock = cpu_seconds if name == "sentence" else time.process_time  # only a sentence may need a worker
            start = clock()
            scores = accuracy(replies, cells)
            times.append((clock() - start) / len(replies) * 1e6)
            assert scores == [float(a == b) for a, b in zip(answers, golds, strict=True)]
        results[name] = min(times)
    accuracy.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of rlft, to time in the same run")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.batches)))
        return
    print(f"{'µs a completion':30}", *(f"{name:>9}" for name in FORMS))
    for checkout in filter(None, [Path(__file__).parents[1], args.against]):
        command = [sys.executable, "-P", __file__, "--measure", f"--batches={args.batches}"]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)})
        print(f"{checkout!s:30}", *(f"{value:9.1f}" for value in json.loads(output).values()))


if __name__ == "__main__":
    main()
