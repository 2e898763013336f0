"""ms-swift's names for chat templates. rlft always uses the model's own, so --template can only be checked."""

import logging
from typing import Any

from rlft.errors import UserError

logger = logging.getLogger(__name__)

# How each template begins a reply, which tells the formats apart.
_NAMES = {
    "<|im_start|>assistant": """
        chatml qwen qwen2_5 qwen2_5_math qwen3 qwen3_nothinking qwen3_coder qwen3_5 qwen3_8 internlm2 yi_coder""",
    "<|im_start|>assistant\n<think>": "qwen3_thinking qwq",
    "<|start_header_id|>assistant<|end_header_id|>": "llama3 llama3_2",
    "[/INST]": "llama mistral_nemo mistral_2512 mistral_2512_thinking",
    "<start_of_turn>model": "gemma gemma3_text gemma3_vision gemma3n",
    "<|turn>model": "gemma4 gemma4_nothinking",
    "<|assistant|>": "phi3 chatglm4 glm4 glm4_5 glm4_7 olmoe_0924",
    "<\uff5cAssistant\uff5c>": "deepseek_r1 deepseek_v2_5 deepseek_v3_1",
    "<|start|>assistant": "gpt_oss",
    "<seed:bos>assistant": "seed_oss",
}
_REPLY_STARTS = {name: start for start, names in _NAMES.items() for name in names.split()}


def check_template(name: str | None, tokenizer: Any) -> None:
    if name is None:
        return
    remedy = "rlft renders prompts with the model's own chat template. Drop --template, or change the model's."
    if name not in _REPLY_STARTS:
        raise UserError(f"rlft cannot tell whether --template {name} is the model's own. {remedy}")
    chat = [{"role": "user", "content": "?"}]
    own = tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if _REPLY_STARTS[name] not in (own or ""):
        raise UserError(f"--template {name} is not the model's own. {remedy}")
    logger.warning("For --template %s, the model's own chat template is used, with its default system prompt.", name)
