"""An adapter is reproduced exactly or refused at the start, and only on the weights that it was trained on."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, EetqConfig, FbgemmFp8Config
from transformers.quantizers import AutoHfQuantizer

import rlft
from rlft.arguments.deploy import DeployArguments
from rlft.arguments.infer import InferArguments
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.reference import make_reference
from rlft.backends.transformers.teacher import load_teacher
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError
from rlft.model import loading, lora
from rlft.model.origin import BASE_RECORD, fingerprint
from rlft.model.quantised import why_never_plain
from rlft.pipelines import infer
from tests.saving.shipped import rewrite, ship, stored
from tests.saving.trips import assert_same, brief, exported, load, logits, save_peft, teach, train
from tests.tiny import make_model, save_model
from tests.trainer.runs import read_log

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = torch.device("cpu")
Q = dict(task_type="CAUSAL_LM", target_modules=["q_proj"])


def roles(base, adapter, folder):
    """Each command that takes an adapter."""
    base, adapter = str(base), str(adapter)
    yield lambda: rlft.rlhf(**brief(base, folder / "policy", adapters=[adapter]))
    yield lambda: rlft.rlhf(**brief(base, folder / "reference", ref_adapters=[adapter], beta=0.1))
    yield lambda: rlft.rlhf(**brief(base, folder / "teacher", teacher_model=base, teacher_adapters=[adapter]))
    yield lambda: infer.run(parse_job(InferArguments, {"model": base, "adapters": adapter}))
    yield lambda: exported(adapter, folder / "export", model=base)
    yield lambda: loading.load_model(parse_job(DeployArguments, {"model": base, "adapters": adapter}).model, CPU)


def assert_refused_in_every_role(message, base, adapter, folder):
    for role in roles(base, adapter, folder):
        with pytest.raises(UserError, match=message):
            role()
    assert not list(folder.glob("*/run/checkpoint-*")) and not (folder / "export").exists()


REFUSED = {
    "modules_to_save": LoraConfig(**Q, modules_to_save=["lm_head"]),
    "trainable_token_indices": LoraConfig(**Q, trainable_token_indices=[5]),
    "bias is": LoraConfig(**Q, bias="all"),
    "lora_bias": LoraConfig(**Q, lora_bias=True),
    "pissa": LoraConfig(**Q, init_lora_weights="pissa"),
    "alora": LoraConfig(**Q, alora_invocation_tokens=[5]),
    "layer_replication": LoraConfig(**Q, layer_replication=[(0, 2), (1, 2)]),
    "DoRA on": LoraConfig(target_modules=["embed_tokens"], use_dora=True),
    "IA3": peft.IA3Config(**Q, feedforward_modules=[]),
    "ADALORA": peft.AdaLoraConfig(**Q, total_step=4),
    "LOKR": peft.LoKrConfig(**Q),
    "PROMPT_TUNING": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_kinds_are_refused_in_every_role(model_dir, tmp_path, reason):
    save_peft(load(model_dir), REFUSED[reason], tmp_path / "adapter")
    assert_refused_in_every_role(f"more than plain LoRA.*{reason}", model_dir, tmp_path / "adapter", tmp_path)


def test_a_setting_from_a_later_peft_and_a_changed_embedding_are_refused(model_dir, tmp_path):
    model = load(model_dir)
    model.get_input_embeddings().weight.data[7] += 1
    save_peft(model, LoraConfig(**Q), tmp_path, save_embedding_layers=True)
    args = ModelArguments(model=model_dir, adapters=(str(tmp_path),))
    with pytest.raises(UserError, match=r"its own model\.embed_tokens"):
        loading.load_model(args, CPU)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"use_novelty": True}))
    with pytest.raises(UserError, match="use_novelty"):
        loading.load_config(args)


@pytest.mark.parametrize("name", ["tied", "bnb"])
@pytest.mark.parametrize(
    "kind", [{"use_dora": True}, {"use_rslora": True, "target_modules": ["embed_tokens", "v_proj"]}]
)
def test_a_teacher_a_reference_and_a_start_for_full_tuning_are_exact(tmp_path, name, kind):
    base, adapter = str(ship(tmp_path, name)[0]), str(tmp_path / "adapter")
    expected = logits(save_peft(load(base), LoraConfig(**Q | kind), adapter))
    others = dict(teacher_model=base, teacher_adapters=[adapter], ref_model=base, ref_adapters=[adapter], beta=0.1)
    args = parse_job(RLHFArguments, brief(base, tmp_path, **others))
    policy = loading.load_model(args.model, CPU)
    assert_same(logits(load_teacher(args, policy, CPU)[0]), expected)
    assert_same(logits(make_reference(args, policy, CPU).model), expected)
    if name != "bnb":
        checkpoint, _ = train(base, tmp_path, adapters=[adapter], tuner_type="full", learning_rate=0)
        assert_same(logits(load(checkpoint)), expected)


def test_an_adapter_knows_its_base(tmp_path):
    base = Path(save_model(tmp_path / "base"))
    checkpoint, trained = train(base, tmp_path)
    moved = tmp_path / "moved"
    load(base).save_pretrained(moved, max_shard_size=100_000)
    assert_same(logits(load(exported(checkpoint, tmp_path / "merged", model=str(moved)))), trained)

    shutil.copy(tmp_path / "merged" / "model.safetensors", base)
    assert_refused_in_every_role("trained on other weights", base, checkpoint, tmp_path / "roles")
    with pytest.raises(UserError, match="trained with other weights"):
        train(base, tmp_path, resume_from_checkpoint="auto", max_steps=2)
    (checkpoint / BASE_RECORD).unlink()
    assert_same(logits(load(exported(checkpoint, tmp_path / "twice"))), logits(load(base, adapter=checkpoint)))


@pytest.mark.parametrize("flag", ["adapters", "ref_model", "ref_adapters", "teacher_model", "teacher_adapters"])
def test_a_resume_needs_the_weights_of_every_model_and_adapter(model_dir, tmp_path, flag):
    given = tmp_path / "given"
    if flag.endswith("adapters"):
        save_peft(load(model_dir), LoraConfig(**Q), given)
    else:
        shutil.copytree(model_dir, given)
    job = brief(model_dir, tmp_path, beta=0.1, resume_from_checkpoint="auto", **{flag: str(given)})
    job |= dict(teacher_model=model_dir) if flag == "teacher_adapters" else {}
    rlft.rlhf(**job)
    job[flag] = str(moved := given.rename(tmp_path / "moved"))
    manifest = rlft.rlhf(**job | dict(max_steps=2)).checkpoint / "checkpoint.json"

    [file] = moved.glob("*.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(UserError, match=f"trained with other weights than {moved} now holds"):
        rlft.rlhf(**job | dict(max_steps=3))
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "sources"}))
    assert rlft.rlhf(**job | dict(max_steps=3)).checkpoint.name == "checkpoint-3"


def test_a_fingerprint_sees_a_change_to_any_tensor_but_not_a_wider_dtype():
    weights = make_model("qwen3_moe", dtype=torch.bfloat16).state_dict()
    assert fingerprint(weights) == fingerprint({name: weight.float() for name, weight in weights.items()})
    for name, weight in weights.items():
        assert fingerprint(weights | {name: weight * 1.01}) != fingerprint(weights)


@pytest.mark.parametrize("name", ["qwen3.5", "llama4"])
def test_an_adapter_of_the_text_model_alone_fits_the_model_as_shipped(tmp_path, name):
    base, _ = ship(tmp_path, name)
    alone = AutoModelForCausalLM.from_pretrained(base, use_kernels=False)
    expected = logits(save_peft(alone, LoraConfig(target_modules=["q_proj", "up_proj"]), tmp_path / "adapter"))
    checkpoint, trained = train(base, tmp_path, adapters=[str(tmp_path / "adapter")], learning_rate=0)
    assert_same(trained, expected)
    assert_same(logits(load(base, adapter=checkpoint)), expected)


@pytest.mark.parametrize(("name", "tuner"), [("moe", "lora"), ("qwen3.5", "lora"), ("qwen3.5", "full")])
def test_a_run_on_the_layers_of_the_first_release_resumes(tmp_path, monkeypatch, name, tuner):
    """It adapted routers and experts, and loaded Qwen3.5's text model alone."""
    base, _ = ship(tmp_path, name)
    job = brief(base, tmp_path, tuner_type=tuner, max_steps=2, save_steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(lora, "_all_linear", lambda *_: "all-linear")
        patch.setattr(loading, "class_as_shipped", lambda _: AutoModelForCausalLM)
        first = rlft.rlhf(**job).folder
    again = rlft.rlhf(**job | {"output_dir": str(tmp_path / "again"), "resume_from_checkpoint": first / "checkpoint-1"})
    assert read_log(again.folder)[-1]["grad_norm"] == pytest.approx(read_log(first)[-1]["grad_norm"], rel=1e-3)


def test_a_reward_model_whose_head_had_an_adapter_resumes(model_dir, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lora, "_all_linear", lambda *_: "all-linear")
        first = teach("rm", model_dir, tmp_path, max_steps=2, save_steps=1)
    settings = dict(max_steps=2, resume_from_checkpoint=first.with_name("checkpoint-1"), output_dir=tmp_path / "again")
    torch.testing.assert_close(stored(teach("rm", model_dir, tmp_path, **settings)), stored(first))


def test_an_adapter_with_a_tensor_that_fits_no_layer_is_refused(model_dir, tmp_path):
    save_peft(load(model_dir), LoraConfig(**Q), tmp_path)
    file, stray = tmp_path / "adapter_model.safetensors", "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    save_file(load_file(file) | {stray: torch.ones(8, 64)}, file)
    with pytest.raises(UserError, match=r"left over, such as .*up_proj"):
        loading.load_model(ModelArguments(model=model_dir, adapters=(str(tmp_path),)), CPU)


def test_what_could_not_be_saved_whole_is_refused_before_training(tmp_path, capsys):
    base, _ = ship(tmp_path, "fp8")
    with pytest.raises(UserError, match="Leave out --quant_method"):
        train(base, tmp_path / "twice", quant_method="bnb")
    rewrite(base, stored(base) | {"mtp.fc.weight_packed": torch.ones(4, 4, dtype=torch.int32)})
    with pytest.raises(UserError, match=r"mtp\.fc\.weight_packed is quantised"):
        train(base, tmp_path / "packed", tuner_type="full")
    rlft.rlhf(**brief(base, tmp_path / "lora"))
    assert "cannot be exported: mtp.fc.weight_packed" in capsys.readouterr().err.partition("step 1/1")[0]
    with pytest.raises(UserError, match=r"cannot be exported: mtp\.fc\.weight_packed"):
        exported(tmp_path / "lora" / "run", tmp_path / "export")
    rewrite(base, stored(base), quantization_config={"quant_method": "novelty"})
    with pytest.raises(UserError, match="Cannot read how"):
        train(base, tmp_path / "unknown")


def test_weights_that_stay_quantised_train_only_if_their_quantizer_can():
    """Their kernels need a GPU, so a plain model carries the quantizer."""
    model = make_model("llama")
    model.is_quantized, model.hf_quantizer = True, AutoHfQuantizer.from_config(FbgemmFp8Config())
    with pytest.raises(UserError, match="fbgemm_fp8 weights pass no gradient back"):
        lora.make_trainable(model, TunerArguments(tuner_type="lora"), seed=0)
    model.hf_quantizer = AutoHfQuantizer.from_config(EetqConfig())
    assert why_never_plain(model, {}) == "its eetq weights cannot be dequantised"
    with pytest.raises(UserError, match="needs --tuner_type lora"):
        lora.make_trainable(model, TunerArguments(tuner_type="full"), seed=0)
