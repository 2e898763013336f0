import io
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from jinja2 import Environment, meta
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlft
from rlft.arguments.data import TemplateArguments
from rlft.arguments.export import ExportArguments
from rlft.arguments.infer import InferArguments
from rlft.arguments.templates import serving_template
from rlft.checkpoints.jobs import parse_job
from rlft.data.layouts import read_chat
from rlft.data.template import Template
from rlft.errors import UserError
from rlft.pipelines import export, infer
from tests.tiny import EOS, TEMPLATE, make_tokenizer, save_model

SYSTEM = 'Be {{ brief }} {% now %}, it\'s "é😀"\\n\nplease.'
REWARD = "def even(completion_ids): return [ids[0] % 2 for ids in completion_ids]"


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    """A LoRA run from a CSV, a reward file and a system prompt in a file that is then deleted."""
    folder = tmp_path_factory.mktemp("after")
    (folder / "rows.csv").write_text("question,answer\n" + "".join(f"Q{i},{i}\n" for i in range(10)))
    (folder / "mine.py").write_text(REWARD)
    (folder / "system.txt").write_text(SYSTEM, encoding="utf-8")
    rlft.rlhf(
        model=model_dir,
        dataset=str(folder / "rows.csv"),
        split_dataset_ratio=0.3,
        system=str(folder / "system.txt"),
        reward_funcs=f"{folder}/mine.py:even",
        output_dir=str(folder / "run"),
        add_version=False,
        report_to="none",
        max_steps=1,
        max_completion_length=6,
        learning_rate=0.05,
    )
    (folder / "system.txt").unlink()
    return folder / "run"


def greedy(model, tokenizer, messages):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**ids, do_sample=False, max_new_tokens=6)[0, ids["input_ids"].shape[1] :].tolist()
    return tokenizer.decode(reply[:-1] if reply[-1] == EOS else reply)


def adapted(model_dir, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), str(adapter))


def logits(model):
    return model(torch.arange(4, 30)[None]).logits


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("flag", ["model", "adapters"])
@pytest.mark.parametrize("inner", ["", "checkpoint-1"])
def test_either_flag_recovers_the_model_and_system_prompt(run, model_dir, flag, inner):
    args = parse_job(InferArguments, {flag: str(run / inner)})
    assert (args.model.model, args.data.system) == (model_dir, SYSTEM)
    assert Path(args.model.adapters[0]).resolve() == (run / "checkpoint-1").resolve()
    assert args.is_chat and not args.reward.reward_funcs
    assert parse_job(InferArguments, {flag: str(run), "system": "Mine"}).data.system == "Mine"


def test_a_checkpoint_cannot_ask_to_run_code(run, tmp_path):
    copy = shutil.copytree(run / "last", tmp_path / "copy")
    saved = json.loads((copy / "args.json").read_text())
    (copy / "args.json").write_text(json.dumps(saved | {"trust_remote_code": True, "external_plugins": ["x.py"]}))
    args = parse_job(InferArguments, {"adapters": str(copy)})
    assert (args.model.trust_remote_code, args.reward.external_plugins) == (False, ())


def test_an_export_is_the_trained_model_and_prompts_itself(run, model_dir, tmp_path):
    options = {"adapters": str(run), "merge_lora": True, "output_dir": str(tmp_path / "merged")}
    folder = export.run(parse_job(ExportArguments, options))
    merged, live = AutoModelForCausalLM.from_pretrained(folder), adapted(model_dir, run / "last")
    torch.testing.assert_close(logits(merged), logits(live), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits(merged), logits(AutoModelForCausalLM.from_pretrained(model_dir)), atol=0.01)
    rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Q"}], tokenize=False
    )
    assert rendered == f"<s>system: {SYSTEM}</s>user: Q</s>"
    assert parse_job(InferArguments, {"model": str(folder)}).data.system == SYSTEM

    with pytest.raises(UserError, match="--exist_ok true"):
        parse_job(ExportArguments, options)
    with pytest.raises(UserError, match="is what is being exported"):
        parse_job(ExportArguments, options | {"output_dir": model_dir, "exist_ok": True})
    export.run(parse_job(ExportArguments, options | {"exist_ok": True, "torch_dtype": "bfloat16"}))
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    assert [path.name for path in tmp_path.iterdir()] == ["merged"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("targets", "tied"), [(["q_proj"], True), (["q_proj", "embed_tokens"], False)])
def test_an_export_keeps_the_tie_or_records_that_it_is_broken(tmp_path, targets, tied):
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    live = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    live.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    folder = export.run(parse_job(ExportArguments, {"adapters": str(tmp_path / "lora")}))
    merged = AutoModelForCausalLM.from_pretrained(folder)
    assert (folder.name, merged.config.tie_word_embeddings) == ("lora-merged", tied)
    torch.testing.assert_close(logits(merged), logits(live), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("template", [None, TEMPLATE, "\n{{ enable_thinking }}{{ tone }}" + TEMPLATE])
@pytest.mark.parametrize("own_system", [None, "Mine"])
def test_the_serving_template_renders_what_training_did(template, own_system):
    tokenizer = make_tokenizer(template)
    options = TemplateArguments(system=SYSTEM, enable_thinking=False, chat_template_kwargs={"tone": [None, 1.5]})
    row = {"prompt": "Q", "system": own_system}
    served = tokenizer.apply_chat_template(
        read_chat(row, None).messages,
        chat_template=serving_template(tokenizer, options),
        add_generation_prompt=True,
        tokenize=False,
    )
    assert served == Template(options, tokenizer).render(read_chat(row, SYSTEM))


def test_a_request_can_override_the_serving_templates_variables():
    tokenizer = make_tokenizer("{{ enable_thinking }}")
    tokenizer.chat_template = serving_template(tokenizer, TemplateArguments(enable_thinking=False))
    chat = [{"role": "user", "content": "Q"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=True) == "True"
    # vLLM passes on only the variables that a template leaves undeclared.
    assert "enable_thinking" in meta.find_undeclared_variables(Environment().parse(tokenizer.chat_template))


def test_chat_keeps_its_history_until_cleared(run, model_dir, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nMore\nclear\nHi\nexit\nunread\n"))
    infer.run(parse_job(InferArguments, {"adapters": str(run)}))
    model, tokenizer = adapted(model_dir, run / "last"), make_tokenizer()
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hi"}]
    first = greedy(model, tokenizer, chat)
    second = greedy(
        model, tokenizer, [*chat, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    )
    assert capsys.readouterr().out == infer.as_text(f"{first}\n{second}\n{first}\n")


def test_scoring_the_held_out_rows_with_pass_at_k(run, tmp_path):
    options = {"adapters": str(run), "load_data_args": True, "num_samples": 4}
    summary = infer.run(parse_job(InferArguments, options | {"result_path": str(tmp_path / "a.jsonl")}))
    infer.run(parse_job(InferArguments, options | {"result_path": str(tmp_path / "b.jsonl"), "max_batch_size": 1}))
    results = read(tmp_path / "a.jsonl")
    assert results == read(tmp_path / "b.jsonl")
    passed = torch.tensor([[*result["rewards"].values()] for result in results]).view(3, 4)
    assert 0 < passed.mean() < 1 and summary["prompts"] == 3
    for k in (1, 2, 4):
        draws = [passed[:, list(chosen)].amax(1) for chosen in itertools.combinations(range(4), k)]
        assert summary[f"pass@{k}"] == pytest.approx(torch.stack(draws).mean().item())
    assert summary["reward"] == pytest.approx(summary["pass@1"])
    with pytest.raises(UserError, match="exists"):
        parse_job(InferArguments, options | {"result_path": str(tmp_path / "a.jsonl")})
