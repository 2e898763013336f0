"""The options that concern a model's chat template: checking --template, and writing the others into it."""

import logging
from typing import Any

from rlft.arguments.data import TemplateArguments
from rlft.errors import UserError

logger = logging.getLogger(__name__)

_PLAIN_TEXT = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
# ms-swift's names for templates, by how each begins a reply, which tells the formats apart.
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


def serving_template(tokenizer: Any, data: TemplateArguments, name: str | None = None) -> str:
    """A chat template with which any server prompts the model as in training. A request can still override it."""
    if data.use_chat_template and tokenizer.chat_template:
        template = tokenizer.get_chat_template(name)
    else:
        template = "{{ bos_token }}" * adds_bos(tokenizer) + _PLAIN_TEXT
    # Jinja reads Python's literals, so repr() keeps the user's text from being taken as template code.
    defaults = [
        f"{{% if {key} is not defined %}}{{% set {key} = {value!r} %}}{{% endif %}}"
        for key, value in data.variables.items()
        if key.isidentifier()
    ]
    if data.system:
        system = [{"role": "system", "content": data.system}]
        defaults.append(
            f"{{% if messages[0].role != 'system' %}}{{% set messages = {system!r} + messages %}}{{% endif %}}"
        )
    # The empty expression keeps trim_blocks from eating a first newline, and a server from taking text for a path.
    return "".join(defaults) + "{{ '' }}" * (not template.lstrip(" \t").startswith("{")) + template


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("x")[:1] == [tokenizer.bos_token_id]
