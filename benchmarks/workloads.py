"""What the benchmarks share: model shapes with random weights, a tokenizer for them, and seeded prompts."""

import math
import random
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen2Tokenizer

PAD, EOS, UNKNOWN = range(3)
PROMPTS, GROUP = 16, 8
_LETTERS = "abcdefghijklmnopqrstuvw"  # enough for the largest vocabulary
FIRST_WORD = 4 + len(_LETTERS)


def make_shape(family: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: object) -> dict:
    sizes = dict(hidden_size=hidden, intermediate_size=mlp, num_hidden_layers=layers, vocab_size=151_936)
    return dict(sizes, model_type=family, num_attention_heads=heads, num_key_value_heads=kv_heads, **more)


_QWEN35 = dict(head_dim=256, linear_num_key_heads=16, vocab_size=248_320, tie_word_embeddings=True)
SHAPES = {
    "tiny": make_shape("qwen2", 64, 128, 2, 2, 1, vocab_size=512, tie_word_embeddings=True),  # for a smoke run on a CPU
    "0.5b": make_shape("qwen2", 896, 4864, 24, 14, 2, tie_word_embeddings=True),  # Qwen2.5-0.5B
    "1.5b": make_shape("qwen2", 1536, 8960, 28, 12, 2, tie_word_embeddings=True),  # Qwen2.5-1.5B
    "8b": make_shape("qwen3", 4096, 12288, 36, 32, 8, head_dim=128, max_position_embeddings=2**17),  # Qwen3-8B
    # Qwen3-30B-A3B, cut to 6 of its 48 layers
    "moe": make_shape("qwen3_moe", 2048, 6144, 6, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768),
    "4b": make_shape("qwen3", 2560, 9728, 36, 32, 8, head_dim=128, tie_word_embeddings=True),  # Qwen3-4B
    "qwen3.5-2b": make_shape("qwen3_5_text", 2048, 6144, 24, 8, 2, linear_num_value_heads=16, **_QWEN35),
    "qwen3.5-4b": make_shape("qwen3_5_text", 2560, 9216, 32, 16, 4, linear_num_value_heads=32, **_QWEN35),
    "gemma3-1b": make_shape("gemma3_text", 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512, vocab_size=262_144),
    # gpt-oss-20b, cut to 4 of its 24 layers
    "gpt-oss": make_shape("gpt_oss", 2880, 2880, 4, 64, 8, head_dim=64, num_local_experts=32, vocab_size=201_088),
    "olmo2-1b": make_shape("olmo2", 2048, 8192, 16, 16, 16, vocab_size=100_352, max_position_embeddings=4096),
}


@dataclass(frozen=True)
class Workload:
    """Lengths in tokens. Prompts are uniform between two bounds; completions are spread around a typical length."""

    shortest_prompt: int
    longest_prompt: int
    typical_completion: int
    max_completion: int


WORKLOADS = {
    "tiny": Workload(4, 16, 25, 64),
    "math": Workload(64, 256, 400, 1024),
    "context": Workload(1024, 3072, 200, 512),
    "reasoning": Workload(64, 256, 1600, 4096),
    "long": Workload(64, 256, 3200, 8192),
    "32k": Workload(256, 256, 10**6, 2**15 - 256),
    "128k": Workload(2**17 - 256, 2**17 - 256, 10**6, 256),
}


def vocab_size(shape: str) -> int:
    return SHAPES[shape]["vocab_size"]


def make_model(shape: str = "1.5b", device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> PreTrainedModel:
    """A model of this shape, with the same random weights on every call."""
    config = AutoConfig.for_model(**SHAPES[shape], pad_token_id=PAD, eos_token_id=EOS, bos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@cache
def _tokens() -> list[str]:
    words = ("Ġ" + "".join(word) for length in range(1, 5) for word in product(_LETTERS, repeat=length))
    return ["<pad>", "<eos>", "<unk>", "Ġ", *_LETTERS, *words]


def to_text(token_ids: list[int]) -> str:
    """The text that `make_tokenizer` encodes to these ids, which are FIRST_WORD or more."""
    return "".join(_tokens()[token] for token in token_ids).replace("Ġ", " ")


def make_tokenizer(shape: str = "1.5b") -> PreTrainedTokenizerFast:
    """One word per id. It is Qwen's kind of tokenizer, because transformers loads no other kind for a Qwen model."""
    tokens = _tokens()[: vocab_size(shape)]
    merges = [(word[:-1], word[-1]) for word in tokens[FIRST_WORD:]]
    special = dict(pad_token=tokens[PAD], eos_token=tokens[EOS], unk_token=tokens[UNKNOWN])
    return Qwen2Tokenizer({token: index for index, token in enumerate(tokens)}, merges, **special)


def stop_token_ids(workload: str = "math", shape: str = "1.5b") -> list[int]:
    """Random weights sample almost uniformly, so one stop token in n gives lengths around n: 380 for `math`."""
    vocab = vocab_size(shape)
    return list(range(vocab - round(vocab / WORKLOADS[workload].typical_completion), vocab))


def make_groups(
    workload: str = "math", seed: int = 0, shape: str = "1.5b", prompts: int = PROMPTS, group: int = GROUP
) -> list[tuple[list[int], list[list[int]]]]:
    """Each prompt with its group of completions, which have log-normal lengths and end in EOS."""
    lengths, rng = WORKLOADS[workload], random.Random(seed)
    ordinary = range(FIRST_WORD, vocab_size(shape))

    def prompt() -> list[int]:
        return rng.choices(ordinary, k=rng.randint(lengths.shortest_prompt, lengths.longest_prompt))

    def completion() -> list[int]:
        length = int(rng.lognormvariate(math.log(lengths.typical_completion), 0.6))
        return [*rng.choices(ordinary, k=min(max(length, 4), lengths.max_completion) - 1), EOS]

    return [(prompt(), [completion() for _ in range(group)]) for _ in range(prompts)]
