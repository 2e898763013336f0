"""Serve chats with `tools`: a template that shows them to the model, and the parser that reads its calls."""

import copy
import json
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from rlft.arguments.deploy import DeployArguments
from rlft.arguments.templates import serving_template

# What marks each way to write a call, in a rendered chat with a call of `probe`, and vLLM's parser for it.
VLLM_PARSERS = {
    "<seed:tool_call>": "seed_oss",
    "<function=probe>": "qwen3_coder",
    "</arg_key>": "glm47",
    '<tool_call>\n{"name"': "hermes",
    '{"name": "probe", "parameters": {"x"': "llama3_json",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call>call:": "gemma4",
    "<start_function_call>": "functiongemma",
    "to=functions.probe": "openai",
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "<function_calls>probe(": "olmo3",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<minimax:tool_call>": "minimax_m2",
    '<function name="probe">': "minicpm5",
    "<｜DSML｜ calls>": "deepseek_v41",
    "<|content_invoke_tool_json|>": "inkling",
    "<atem:function_calls>": "muse_glimmer",
}
# LMDeploy's names for those of them that it has.
IN_LMDEPLOY = dict(qwen3_coder="qwen3coder", glm47="glm47", hermes="qwen3", llama3_json="llama3", kimi_k2="kimi_k2")

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Tests.", "parameters": _PARAMETERS}}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
CHAT = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]

# Goes ahead of a template that knows no tools, and writes them, the calls and their results into plain messages.
# The description opens the first message, since some templates take no system prompt.
_IN_PLAIN_MESSAGES = r"""
{%- if tools -%}
  {%- set plain = namespace(messages=[], text='') -%}
  {%- set plain.text = 'You can call these functions:\n' ~ tools | map('tojson') | join('\n')
      ~ '\n\nWrite each call like this:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>\n\n' -%}
  {%- for turn in messages -%}
    {%- set text = turn.content if turn.content is string else (turn.content or []) | map(attribute='text') | join -%}
    {%- set text = '<tool_response>\n' ~ text ~ '\n</tool_response>\n' if turn.role == 'tool' else text -%}
    {%- set plain.text = plain.text ~ text -%}
    {%- for call in (turn.tool_calls or []) | map(attribute='function') -%}
      {%- set written = {'name': call.name, 'arguments': call.arguments} | tojson -%}
      {%- set plain.text = plain.text ~ '<tool_call>\n' ~ written ~ '\n</tool_call>' -%}
    {%- endfor -%}
    {%- if turn.role != 'tool' or loop.last or loop.nextitem.role != 'tool' -%}
      {%- set role = 'user' if turn.role == 'tool' else turn.role -%}
      {%- set plain.messages = plain.messages + [{'role': role, 'content': plain.text}] -%}
      {%- set plain.text = '' -%}
    {%- endif -%}
  {%- endfor -%}
  {%- set messages = plain.messages -%}
{%- endif -%}
{{ '' }}"""


def template_and_parser(args: DeployArguments, tokenizer: Any) -> tuple[str, str | None]:
    """The chat template to serve, and the name of the engine's parser for its calls, if there is one."""
    template = serving_template(tokenizer, args.template)
    if args.given_tool_parser:
        return template, args.given_tool_parser
    if tokenizer.chat_template and "probe" not in _rendered(tokenizer, template, CHAT[:1]):
        taught = copy.copy(tokenizer)
        taught.chat_template = _IN_PLAIN_MESSAGES + tokenizer.get_chat_template()
        template = serving_template(taught, args.template)
    text = _rendered(tokenizer, template, CHAT)
    parser = next((name for marker, name in VLLM_PARSERS.items() if marker in text), None)
    return template, IN_LMDEPLOY.get(parser) if parser and args.infer_backend == "lmdeploy" else parser


def offers_tools(body: bytes) -> bool:
    with suppress(ValueError, AttributeError, RecursionError):  # the engine says what is wrong with it
        request = json.loads(body)
        return bool(request.get("tools")) and request.get("tool_choice") != "none"
    return False


def _rendered(tokenizer: Any, template: str, chat: list) -> str:
    try:
        return tokenizer.apply_chat_template(chat, TOOLS, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):  # chats without tools may still work
        return ""
