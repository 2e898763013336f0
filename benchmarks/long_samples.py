"""Train Qwen3-8B's shape on very long samples, at the defaults, and show the peak of GPU memory.

python -m benchmarks.long_samples [CASE ...] [--json]
"""

from benchmarks.output import conclude, make_parser, say
from benchmarks.trainers import Case, isolated, model_folder, time_rlft

ONE_PAIR = dict(lora=True, prompts=1, group=2, steps=2)
CASES = {
    "128k-lora": Case("8b", "128k", memory_gib=78, **ONE_PAIR),
    "32k-qlora": Case("8b", "32k", memory_gib=24, rlft=dict(quant_method="bnb"), **ONE_PAIR),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    args, results = parser.parse_args(), {}
    with model_folder("8b") as folder:
        for name in args.cases:
            result = results[name] = isolated(time_rlft, CASES[name], folder, False)
            say(args, f"{name}: {result['seconds']:.1f} s a step, peak {result['peak_gib']:.1f} GiB")
    conclude(args, results=results)


if __name__ == "__main__":
    main()
