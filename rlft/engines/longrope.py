"""Keep vLLM on LongRoPE's short factors. It cannot change factors within a sequence, as the model does."""

from transformers import PreTrainedConfig

from rlft.errors import UserError
from rlft.model.layers import rope_switch


def check_vllm_context(config: PreTrainedConfig, max_model_len: int, remedy: str) -> None:
    if (switch := rope_switch(config)) and max_model_len > switch:
        raise UserError(
            f"With a context of {max_model_len} tokens vLLM takes LongRoPE's long factors for every sequence, while "
            f"the model takes its short ones up to {switch} tokens. {remedy} --vllm_max_model_len {switch}."
        )
