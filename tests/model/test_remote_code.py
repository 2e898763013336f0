"""A model that brings its own modelling file."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils

import rlft
from rlft.arguments.export import ExportArguments
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError
from rlft.pipelines import export
from tests.tiny import save_model
from tests.trainer.runs import options, read_log

CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, output: -output)
"""
IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = Path(save_model(tmp_path / "own"))
    (folder / "modeling_own.py").write_text(CODE.format(witness=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config | own))
    return str(folder)


def test_its_code_does_not_run_without_the_flag(own_model, tmp_path):
    with pytest.raises(UserError, match="--trust_remote_code true"):
        rlft.rlhf(**options(own_model, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_it_trains_resumes_and_is_saved_with_its_code(own_model, tmp_path, tuner):
    job = options(own_model, tmp_path, trust_remote_code=True, tuner_type=tuner, max_steps=2, save_steps=1)
    run = rlft.rlhf(**job).folder
    assert max(line["rollout/logprob_gap"] for line in read_log(run)) < 1e-4
    again = rlft.rlhf(**job | {"output_dir": str(tmp_path / "again"), "resume_from_checkpoint": run / "checkpoint-1"})
    assert read_log(again.folder)[-1]["grad_norm"] == pytest.approx(read_log(run)[-1]["grad_norm"])

    saved = again.checkpoint
    if tuner == "lora":
        saved = tmp_path / "merged"
        flags = dict(adapters=[again.checkpoint], merge_lora=True, output_dir=saved, trust_remote_code=True)
        export.run(parse_job(ExportArguments, flags))
    before = AutoModelForCausalLM.from_pretrained(own_model, trust_remote_code=True, use_kernels=False)(IDS).logits
    Path(own_model, "modeling_own.py").unlink()
    trained = AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=True, use_kernels=False)
    assert type(trained).__name__ == "OwnForCausalLM" and (saved / "modeling_own.py").exists()
    assert not torch.equal(trained(IDS).logits, before)
