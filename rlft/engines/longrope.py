"""Keep vLLM and LMDeploy on LongRoPE's short factors. They cannot change factors within a row, as the model does."""

from transformers import PreTrainedConfig

from rlft.errors import UserError
from rlft.model.layers import rope_switch


def check_rows(config: PreTrainedConfig, max_length: int) -> None:
    if (switch := rope_switch(config)) and max_length > switch:
        raise UserError(
            f"This model's LongRoPE changes its factors after {switch} tokens, which vLLM and LMDeploy cannot do "
            f"within a row, and a prompt and its completion may need {max_length}. Lower --max_length or "
            "--max_completion_length, or use the embedded engine."
        )


def check_vllm_context(config: PreTrainedConfig, max_model_len: int, remedy: str) -> None:
    if (switch := rope_switch(config)) and max_model_len > switch:
        raise UserError(
            f"With a context of {max_model_len} tokens vLLM takes LongRoPE's long factors for every row, while the "
            f"model takes its short ones up to {switch} tokens. {remedy} --vllm_max_model_len {switch}."
        )
