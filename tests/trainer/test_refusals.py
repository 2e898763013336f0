"""Models and adapters that cannot serve are refused as the user's mistake, before anything is sampled."""

import json

import pytest

from rlft.arguments.model import ModelArguments
from rlft.errors import UserError
from rlft.model.loading import find_device, load_model
from tests.tiny import VOCAB, make_tokenizer, save_model
from tests.trainer.runs import options, save_adapter, trainer_for


def assert_refused(message, model, folder, **settings):
    with pytest.raises(UserError, match=message), trainer_for(options(str(model), folder, **settings)):
        pass


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "changes",
    [dict(intermediate_size=96), dict(hidden_size="wide"), dict(quantization_config=dict(quant_method="awq", bits=4))],
)
def test_a_config_that_does_not_load(tmp_path, changes):
    model = save_model(tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", **changes)
    assert_refused("Cannot load", model, tmp_path)


def test_files_that_were_cut_short(model_dir, tmp_path):
    model, adapter = save_model(tmp_path / "model"), save_adapter(model_dir, tmp_path / "adapter")
    for path in tmp_path.glob("*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:5000])
    assert_refused("Cannot load the weights", model, tmp_path)
    assert_refused("incomplete", model_dir, tmp_path, adapters=[adapter])


@pytest.mark.parametrize("flag", ["adapters", "ref_adapters"])
@pytest.mark.parametrize(("trained_on", "used_on"), [(3, 4), (4, 3)])
def test_an_adapter_of_a_model_of_another_depth(tmp_path, flag, trained_on, used_on):
    adapter = save_adapter(save_model(tmp_path / "other", num_hidden_layers=trained_on), tmp_path / "adapter")
    model = save_model(tmp_path / "model", num_hidden_layers=used_on)
    assert_refused("does not fit", model, tmp_path, tuner_type="lora", **{flag: [adapter]})


def test_full_tuning_of_a_model_that_is_stored_quantised(model_dir, tmp_path):
    load_model(ModelArguments(model=model_dir, quant_method="bnb"), find_device()).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    assert_refused("--tuner_type lora", tmp_path / "model", tmp_path)


def test_a_reference_that_cannot_read_the_policys_tokens(model_dir, tmp_path):
    wide = save_model(tmp_path / "wide", vocab_size=VOCAB + 4)
    assert_refused("--ref_model .* 260 rows", wide, tmp_path, ref_model=model_dir)
    short = save_model(tmp_path / "short", max_position_embeddings=8)
    assert_refused("context of --ref_model", model_dir, tmp_path, ref_model=short)
    path = tmp_path / "wide" / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    assert_refused("--ref_model .* another tokenizer", model_dir, tmp_path, ref_model=wide)


def test_ligers_loss_on_soft_capped_logits(tmp_path):
    assert_refused("soft-capped", save_model(tmp_path / "model", "gemma2"), tmp_path, use_liger_loss=True)


def test_a_tokenizer_with_more_tokens_than_the_model(tmp_path):
    assert_refused("vocabulary has 60 rows", save_model(tmp_path / "model", vocab_size=60), tmp_path)
