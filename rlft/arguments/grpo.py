"""How completions are sampled, reused and compared with a reference."""

from rlft.arguments.fields import Arguments, option

SYNC = {"sync_ref_model": (True,)}
LARGEST_GROUP = 16_384
MOST_REPEATS = 1000


class GRPOArguments(Arguments):
    """GRPO"""

    num_generations: int = option(
        8, "Completions per prompt. In gkd the default is 1.", at_least=1, at_most=LARGEST_GROUP
    )
    steps_per_generation: int | None = option(
        None, "Micro-batches sampled at once. Default: gradient_accumulation_steps.", at_least=1
    )
    generation_batch_size: int | None = option(
        None, "Completions sampled at once, over all devices: another way to set steps_per_generation.", at_least=1
    )
    num_iterations: int = option(1, "Times that each completion is trained on.", at_least=1, at_most=MOST_REPEATS)
    dynamic_sample: bool = option(False, "Replace groups whose rewards are all equal with new ones.")
    max_resample_times: int = option(
        3,
        "The most extra batches drawn to replace them.",
        at_least=1,
        at_most=MOST_REPEATS,
        only_if={"dynamic_sample": (True,)},
    )
    async_generate: bool = option(False, "Start to sample later batches before the update, and so with older weights.")
    max_staleness: int = option(
        1,
        "The most batches that are started ahead. More than 1 needs the embedded engine.",
        at_least=1,
        at_most=MOST_REPEATS,
        only_if={"async_generate": (True,)},
    )
    max_logprob_gap: float = option(
        0.5, "Stop if the engine's and the trainer's log-probs differ by more than this on average.", above=0
    )
    ref_model: str | None = option(None, "Reference model of the KL term. Default: the policy that the run began with.")
    ref_adapters: tuple[str, ...] = option((), "A LoRA adapter that is part of the reference.", single=True)
    sync_ref_model: bool = option(False, "Move the reference toward the policy at intervals.")
    ref_model_sync_steps: int = option(512, "Steps between those moves.", at_least=1, only_if=SYNC)
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in each move.", at_least=0, at_most=1, only_if=SYNC)


class SamplingArguments(Arguments):
    """Sampling"""

    max_completion_length: int = option(
        512, "The most tokens in a completion.", at_least=1, aliases=("max_new_tokens",)
    )
    temperature: float = option(0.9, "Temperature of the policy, in sampling and in the loss.", above=0)
    top_p: float = option(1.0, "Sample from the most likely tokens that hold this probability.", above=0, at_most=1)
    top_k: int = option(
        -1, "Sample from this many most likely tokens; -1 or 0 means all.", at_least=-1, at_most=2**31 - 1
    )
    stop_words: tuple[str, ...] = option((), "Texts that end a completion, besides the model's own stop tokens.")
