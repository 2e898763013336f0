"""What is saved is what was trained. `make test-versions` runs this on the oldest and the newest transformers."""

import json
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from tests.saving.shipped import SHIPPED, ship, stored
from tests.saving.trips import assert_same, exported, load, logits, save_peft, teach, train
from tests.tiny import EOS

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")

TUNERS = {"full": dict(tuner_type="full"), "lora": {}, "rslora": dict(use_rslora=True)}
TUNERS["more"] = dict(target_modules=["all-linear", "embed_tokens"])
TUNERS["experts"] = dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
TUNERS["mixtral's"] = dict(target_modules=["q_proj", "w1", "w2", "w3"])
STARTS = {
    "dora": dict(target_modules="all-linear", use_dora=True),
    "embedding": dict(target_modules=["embed_tokens", "q_proj"], rank_pattern={"q_proj": 2}),
}
CASES = [
    *((name, kind) for name in SHIPPED for kind in ("lora", "full")),
    *(("llama", "rslora"), ("moe", "experts"), ("moe-fp8", "experts"), ("tied", "embedding"), ("bnb", "lora")),
    *(("mixtral", "mixtral's"), ("llama", "more")),
    *((name, "dora") for name in ("llama", "fp8", "bnb")),
]
UNTRAINED = ("mtp.", "visual.", "vision_", "multi_modal_projector.", "layers.8.")


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_the_checkpoint_and_the_export_are_the_trained_model(tmp_path, name, kind):
    if name.startswith("compressed") and not find_spec("compressed_tensors"):
        pytest.skip("compressed-tensors comes with vLLM")
    base, plain = ship(tmp_path, name)
    before, settings = logits(load(plain)), TUNERS.get(kind, {})
    if kind in STARTS:
        before = logits(save_peft(load(plain), LoraConfig(task_type="CAUSAL_LM", **STARTS[kind]), tmp_path / "start"))
        settings = dict(adapters=[str(tmp_path / "start")])
    checkpoint, trained = train(base, tmp_path, system="Be brief.", **settings)
    assert (trained - before).abs().max() > 0.01 and (trained - before).std() < 0.7 * before.std()

    whole = [exported(checkpoint, tmp_path / "export"), *[checkpoint] * (kind == "full")]
    if kind != "full":
        assert_same(logits(load(plain, adapter=checkpoint)), trained)
    for folder in whole:
        assert_same(logits(load(folder, like=base)), trained)
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [EOS]
        assert len({path.stat().st_mode for path in folder.iterdir() if path.is_file()}) == 1
        if name != "bnb":
            assert_keeps_the_rest(folder, plain, parts_head=kind == "embedding")
    chat = [{"role": "user", "content": "Q"}]
    prompt = AutoTokenizer.from_pretrained(whole[0]).apply_chat_template(chat, tokenize=False)
    assert prompt == "<s>system: Be brief.</s>user: Q</s>"


def assert_keeps_the_rest(folder, base, parts_head):
    saved, original = stored(folder), stored(base)
    assert saved.keys() == original.keys() | ({"lm_head.weight"} if parts_head else set())
    for key in (key for key in original if any(part in key for part in UNTRAINED)):
        torch.testing.assert_close(saved[key], original[key], atol=0, rtol=0)
    for path in base.glob("*processor*.json"):
        assert json.loads((folder / path.name).read_text()) == json.loads(path.read_text())
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, base)]
    assert all(configs[0].get(key) == configs[1].get(key) for key in ("architectures", "model_type"))
    assert "quantization_config" not in json.dumps(configs[0])


@pytest.mark.parametrize(("bits", "rounding"), [(4, 2e-4), (8, 0.1)])  # 8-bit layers also round their inputs
def test_a_qlora_export_merges_into_the_weights_that_were_trained_on(tmp_path, bits, rounding):
    base, _ = ship(tmp_path, "llama")
    checkpoint, trained = train(base, tmp_path, quant_method="bnb", quant_bits=bits)
    nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = dict(quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **nf4), device_map="cpu")
    assert_same(logits(load(base, adapter=checkpoint, **quantised)), trained)
    assert_same(logits(load(exported(checkpoint, tmp_path / "export"))), trained, atol=rounding)
    unquantised = exported(checkpoint, tmp_path / "other", quant_method="none")
    assert_same(logits(load(unquantised)), logits(load(base, adapter=checkpoint)))


@pytest.mark.parametrize("name", ["moe", "glm-mtp"])
def test_the_default_adapter_leaves_routers_and_routed_experts_alone(tmp_path, name):
    base, _ = ship(tmp_path, name)
    first, _ = train(base, tmp_path)
    second, trained = train(base, tmp_path / "again", adapters=[str(first)])
    layers = {key.split(".")[-3] for key in load_file(second / "adapter_model.safetensors")}
    assert all(layer.endswith("_proj") for layer in layers)
    assert_same(logits(load(base, adapter=second)), trained)


@pytest.mark.parametrize("name", ["qwen3.5-fp8", "gpt-oss-mxfp4"])
@pytest.mark.parametrize(("method", "tuner"), [("sft", "full"), ("dpo", "lora")])
def test_the_other_stages_save_alike(tmp_path, name, method, tuner):
    base, plain = ship(tmp_path, name)
    checkpoint = teach(method, base, tmp_path, tuner_type=tuner)
    folder = exported(checkpoint, tmp_path / "export")
    assert_keeps_the_rest(folder, plain, parts_head=False)
    saved = load(checkpoint, like=base) if tuner == "full" else load(plain, adapter=checkpoint)
    assert_same(logits(load(folder, like=base)), logits(saved))
    before = logits(load(plain))
    assert 0 < (logits(saved) - before).std() < 0.1 * before.std()


def test_a_reward_model_from_quantised_weights_is_saved_as_a_plain_one(tmp_path):
    base, plain = ship(tmp_path, "fp8")
    checkpoint = teach("rm", base, tmp_path)
    saved, key = load(checkpoint), "model.layers.0.mlp.up_proj.weight"
    assert not getattr(saved, "is_quantized", False)
    assert_same(saved.state_dict()[key], stored(plain)[key], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "moe-fp8", "gpt-oss-mxfp4"])
def test_on_a_gpu_quantised_weights_are_dequantised_so_that_every_layer_learns(tmp_path, name):
    base, plain = ship(tmp_path, name)
    checkpoint, trained = train(base, tmp_path, torch_dtype="bfloat16")
    assert all(factor.any() for factor in load_file(checkpoint / "adapter_model.safetensors").values())
    for model in load(plain, adapter=checkpoint), load(exported(checkpoint, tmp_path / "export"), like=base):
        assert (logits(model) - trained).abs().mean() < 0.05 * trained.std()
