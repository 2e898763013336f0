"""A trained model is prompted and stopped as in training."""

import base64
import json
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoTokenizer, GenerationConfig

from rlft.arguments.data import TemplateArguments
from rlft.arguments.infer import InferArguments
from rlft.arguments.model import ModelArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.arguments.templates import serving_template
from rlft.checkpoints.jobs import parse_job
from rlft.data.template import Template
from rlft.errors import UserError
from rlft.model.loading import load_tokenizer, stop_token_ids
from rlft_cli.recipe import read_recipe
from tests.saving.trips import exported, load, save_peft, teach, train
from tests.tiny import END, EOS, PAD, TEMPLATE, make_tokenizer, save_model

CHAT = [{"role": "user", "content": "Q"}]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CLOSING{% endfor %}"


def prompt(folder, **settings):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False, **settings)


@pytest.mark.parametrize(
    ("closing", "stops"),
    [("<end>\n", (EOS, END)), (" <end><pad>", (EOS, END)), ("\n\n", (EOS,)), (" Over.<end>", (EOS,))],
)
def test_the_templates_end_of_turn_stops_a_reply(model_dir, closing, stops):
    tokenizer = make_tokenizer(TURNS.replace("CLOSING", closing))
    assert stop_token_ids(ModelArguments(model=model_dir), tokenizer) == stops


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No.') }}"])
def test_without_an_end_of_turn_the_declared_tokens_stop(model_dir, template):
    assert stop_token_ids(ModelArguments(model=model_dir), make_tokenizer(template)) == (EOS,)


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_an_adapter_brings_its_template_and_end_token(model_dir, tmp_path, has_vocabulary):
    adapter, tokenizer = tmp_path / "adapter", make_tokenizer(TURNS.replace("CLOSING", "<end>"))
    save_peft(load(model_dir), LoraConfig(target_modules=["q_proj"]), adapter)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(adapter)
    if not has_vocabulary:
        (adapter / "tokenizer.json").unlink()
    args = parse_job(InferArguments, {"adapters": str(adapter)}).model
    assert stop_token_ids(args, load_tokenizer(args)) == (PAD, EOS, END)
    further, _ = train(model_dir, tmp_path, adapters=[str(adapter)], tuner_type="full")
    for folder in further, exported(adapter, tmp_path / "export"):
        assert prompt(folder) == "[user]Q<end>"
        assert AutoTokenizer.from_pretrained(folder).eos_token_id == PAD
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [PAD, EOS, END]


def test_an_export_keeps_each_of_several_templates(tmp_path):
    base = save_model(tmp_path / "base")
    make_tokenizer({"default": TEMPLATE, "tool_use": "Tools!" + TEMPLATE}).save_pretrained(base)
    for _ in range(2):
        folder = exported(base, tmp_path / "export", system="S", exist_ok=True)
    assert prompt(folder, tools=[{"name": "f"}]) == "Tools!" + prompt(folder) == "Tools!<s>system: S</s>user: Q</s>"


def test_a_value_from_a_checkpoint_is_never_a_path_to_read(model_dir, tmp_path):
    checkpoint, _ = train(model_dir, tmp_path)
    notes, record = tmp_path / "notes.txt", checkpoint / "args.json"
    notes.write_text("private")
    saved = json.loads(record.read_text()) | {"system": str(notes), "reward_funcs": ["format"]}
    record.write_text(json.dumps(saved))
    folder = exported(checkpoint, tmp_path / "export")
    assert prompt(folder) == f"<s>system: {notes}</s>user: Q</s>"
    jobs = [parse_job(InferArguments, {"model": str(each)}) for each in (checkpoint, folder)]
    jobs.append(parse_job(RLHFArguments, read_recipe(str(record))[0]))  # as the command to resume does
    assert {Template(job.data, make_tokenizer()).system for job in jobs} == {str(notes)}
    assert parse_job(InferArguments, {"model": str(checkpoint), "system": str(notes)}).data.system == "private"

    record.write_text(json.dumps(saved | {"judge_prompt": str(notes)}))
    with pytest.raises(UserError, match="reads no file that a checkpoint names"):
        parse_job(InferArguments, {"model": str(checkpoint), "load_data_args": True})


def test_a_run_records_its_rubric_and_not_the_file(model_dir, tmp_path):
    (tmp_path / "rubric.txt").write_text("Be fair.")
    options = {"model": model_dir, "dataset": "unused", "reward_funcs": "judge"}
    options |= {"judge_base_url": "http://127.0.0.1:1/v1", "judge_model": "unused"}
    args = parse_job(RLHFArguments, options | {"judge_prompt": str(tmp_path / "rubric.txt")})
    assert args.reward.judge_prompt == "Be fair."


def test_a_server_is_never_given_a_template_that_it_could_open(tmp_path):
    (tmp_path / "notes.txt").touch()  # vLLM takes either a template or its path
    tokenizer = make_tokenizer(str(tmp_path / "notes.txt"))
    served = serving_template(tokenizer, TemplateArguments())
    assert not Path(served).exists()
    assert tokenizer.apply_chat_template(CHAT, chat_template=served, tokenize=False) == tokenizer.chat_template


def test_a_mistral_repository_keeps_its_chat_template_beside_tekken(tmp_path):
    pytest.importorskip("mistral_common", reason="It comes with vLLM.")
    base = Path(save_model(tmp_path / "base", "mistral"))
    vocabulary = [dict(rank=i, token_bytes=base64.b64encode(bytes([i])).decode(), token_str=None) for i in range(256)]
    config = dict(pattern=r"\s+|\S+", num_vocab_tokens=256, default_vocab_size=276, default_num_special_tokens=20)
    (base / "tekken.json").write_text(json.dumps({"config": config | {"version": "v3"}, "vocab": vocabulary}))
    assert type(AutoTokenizer.from_pretrained(base)).__name__ == "MistralCommonBackend"

    taught = teach("sft", base, tmp_path)
    checkpoint, _ = train(base, tmp_path, adapters=[str(taught)])
    assert prompt(exported(checkpoint, tmp_path / "export")) == "<s>user: Q</s>"
    assert load_tokenizer(ModelArguments(model=str(base))).chat_template == TEMPLATE


def test_an_end_token_that_is_written_as_text_is_named(tmp_path):
    args = ModelArguments(model=save_model(tmp_path))
    Path(args.model, "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(UserError, match="must hold token ids, not '</s>'"):
        stop_token_ids(args, load_tokenizer(args))
