"""Chats with `tools`: the template and the parser that a server takes, on chat templates as they ship."""

import json
from importlib.resources import files

import pytest

from rlft.arguments.deploy import DeployArguments
from rlft.checkpoints.jobs import parse_job
from rlft.engines.server.tools import CALL, CHAT, TOOLS, template_and_parser
from rlft.errors import UserError
from tests.tiny import make_tokenizer

SHIPPED = {path.name.removesuffix(".jinja"): path for path in files("trl").joinpath("chat_templates").iterdir()}
WITHOUT_TOOLS = ["smollm2", "gemma", "gemma3", "phi3", "phi4_mini", "qwen2", "llama3", "mistral", "deepseek_r1_distill"]
PARSERS = dict.fromkeys([*WITHOUT_TOOLS, "qwen2_5", "qwen3", "smollm3"], "hermes") | {
    "qwen3_coder": "qwen3_coder",
    "qwen3_5_think": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "llama3_1": "llama3_json",
    "llama3_2": "llama3_json",
    "mistral_7b_v0_3": "mistral",
    "mistral_nemo": "mistral",
    "glm4moe": "glm47",
    "glm5": "glm47",
    "gemma4": "gemma4",
    "gptoss": "openai",
    "lfm2": "lfm2",
    "lfm2_2_5": "lfm2",
    "olmo3_instruct": "olmo3",
    "minicpm5": "minicpm5",
    "deepseekv4_1_flash": "deepseek_v41",
    "inkling": "inkling",
    "muse_glimmer": "muse_glimmer",
}


def served(family, **options):
    """The tokenizer as a server uses it, and the parser."""
    tokenizer = make_tokenizer(SHIPPED[family].read_text())
    tokenizer.chat_template, parser = template_and_parser(
        parse_job(DeployArguments, {"model": "m"} | options), tokenizer
    )
    return tokenizer, parser


def test_each_family_gets_its_parser():
    assert {family: served(family)[1] for family in PARSERS} == PARSERS
    assert served("qwen3", infer_backend="lmdeploy")[1] == "qwen3"
    assert served("qwen3", tool_call_parser="pythonic")[1] == "pythonic"
    assert served("qwen3", vllm_engine_kwargs={"tool-call-parser": "xlam"})[1] == "xlam"


@pytest.mark.parametrize("family", WITHOUT_TOOLS)
def test_a_template_that_knows_no_tools_shows_them_and_is_otherwise_unchanged(family):
    tokenizer, _ = served(family)
    results = [{"role": "tool", "content": "1729"}, {"role": "tool", "content": [{"type": "text", "text": "4104"}]}]
    chat = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}, *results]
    text = tokenizer.apply_chat_template(chat, TOOLS, tokenize=False, add_generation_prompt=True)
    assert json.dumps(TOOLS[0]) in text and "1729" in text and "4104" in text
    assert text.count(f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>") == 2
    stock = make_tokenizer(SHIPPED[family].read_text())
    assert tokenizer.apply_chat_template(CHAT[:1]) == stock.apply_chat_template(CHAT[:1])


def test_the_system_prompt_of_training_stays_beside_the_tools():
    text = served("smollm2", system="Be brief.")[0].apply_chat_template(CHAT[:1], TOOLS, tokenize=False)
    assert "Be brief." in text and json.dumps(TOOLS[0]) in text


def test_calls_of_an_unknown_form_get_no_parser():
    tokenizer = make_tokenizer("{{ tools }}{{ messages }}")
    assert template_and_parser(parse_job(DeployArguments, {"model": "m"}), tokenizer)[1] is None


@pytest.mark.vllm
@pytest.mark.parametrize("family", sorted(PARSERS.keys() - {"gptoss", "smollm3", "lfm2"}))  # these render no plain call
def test_vllms_parser_reads_the_call_that_the_template_writes(family):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    tokenizer, name = served(family)
    tokenizer.add_tokens(["[TOOL_CALLS]", "<|python_tag|>", "<|tool_call_start|>", "<|tool_call_end|>"])
    text = tokenizer.apply_chat_template(CHAT, TOOLS, tokenize=False).rpartition("Go.")[2]
    text = text.rpartition("<|end_header_id|>")[2].removesuffix("<|eot_id|>").removesuffix("</s>")
    if name == "olmo3":  # it takes a reply without the turn's header
        text = text.rpartition("assistant\n")[2]
    request = ChatCompletionRequest(model="m", messages=CHAT[:1], tools=TOOLS)
    parser = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools)
    (call,) = parser.extract_tool_calls(text, request).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("probe", {"x": 1})


@pytest.mark.vllm
def test_a_parser_that_vllm_lacks_is_refused_with_its_list(model_dir):
    from rlft.engines.vllm.server import _usable_parser

    with pytest.raises(UserError, match="hermes"):
        _usable_parser(
            parse_job(DeployArguments, {"model": model_dir, "tool_call_parser": "no"}), "no", make_tokenizer()
        )
    # Mistral's needs a token that this tokenizer lacks. The model is served all the same.
    assert _usable_parser(parse_job(DeployArguments, {"model": model_dir}), "mistral", make_tokenizer()) is None
