"""CPU time and memory to load a large dataset: python -m benchmarks.data --rows 1000000"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from rlft.arguments.data import DataArguments
from rlft.data import load_prompts

QUESTION = "A shop sold {} clips in April, and half as many in May. " * 3 + "How many clips did it sell in all?"


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max_length", type=int, default=1024, help="at 100, every row must be tokenised")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for i in range(args.rows):
                print(json.dumps({"question": QUESTION.format(i, i, i), "answer": str(i)}), file=file)
        before, start = peak_mib(), time.process_time()
        prompts, _ = load_prompts(DataArguments(dataset=(str(path),)), tokenizer, args.max_length)
        seconds = time.process_time() - start
        print(
            f"{len(prompts):,} rows, {path.stat().st_size / 2**20:.0f} MiB: "
            f"{seconds:.1f} s, peak memory grew by {peak_mib() - before:.0f} MiB"
        )


if __name__ == "__main__":
    main()
