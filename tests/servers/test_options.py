import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from rlft.arguments.deploy import DeployArguments
from rlft.arguments.engine import EngineArguments
from rlft.arguments.parsing import to_dict
from rlft.backends.transformers.state import ModelWeights
from rlft.checkpoints.jobs import parse_job
from rlft.engines.factory import check_engine, make_engine
from rlft.engines.requirements import ENGINES, require
from rlft.engines.vllm.settings import engine_options
from rlft.errors import UserError
from rlft.pipelines import deploy
from rlft.runtime.mesh import Mesh
from tests.servers.helpers import job
from tests.tiny import make_model, make_tokenizer


def engine(**options):
    notices = []
    return parse_job(EngineArguments, options, notify=notices.append), notices


@pytest.mark.parametrize(
    "options, urls",
    [
        ({"use_lmdeploy": True}, ["http://127.0.0.1:8000"]),
        ({"vllm_server_port": [1, 2]}, ["http://127.0.0.1:1", "http://127.0.0.1:2"]),
        ({"vllm_server_host": ["a", "::1"]}, ["http://a:8000", "http://[::1]:8000"]),
        ({"vllm_server_base_url": ["https://a/v1/"]}, ["https://a"]),
    ],
)
def test_naming_a_server_chooses_server_mode(options, urls):
    args, notices = engine(use_vllm="use_lmdeploy" not in options, **options)
    assert (args.mode, args.server_urls, notices) == ("server", urls, [])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"use_lmdeploy": True}, "Choose one"),
        ({"vllm_server_host": ["a", "b"], "vllm_server_port": [1, 2, 3]}, "3 values for 2 hosts"),
        ({"vllm_server_host": ["a", "a"]}, "named twice"),
        ({"vllm_server_port": [70000]}, "must look like"),
        ({"vllm_server_base_url": ["a:8000"]}, "must look like"),
        ({"vllm_server_base_url": ["http://user:secret@a"]}, "must look like"),
        ({"vllm_mode": "server", "vllm_server_api_key": "two\nsecret lines"}, "printable ASCII"),
        ({"vllm_engine_kwargs": {"hf_token": "abc"}}, "variable HF_TOKEN"),
        ({"async_generate": True, "sleep_level": 1}, "cannot do with --sleep_level"),
        ({"async_generate": True, "max_staleness": 2}, "Drop --max_staleness"),
    ],
)
def test_conflicts_are_refused(options, message):
    with pytest.raises(UserError, match=message) as error:
        job("model", **options)
    assert "secret" not in str(error.value)


def test_options_without_effect_are_reported():
    _, (notice,) = engine(use_vllm=True, vllm_mode="server", max_model_len=99)
    assert "`rlft deploy --vllm_max_model_len" in notice
    assert "--sleep_level has no effect without --use_vllm" in engine(sleep_level=1)[1][0]
    assert engine(use_vllm=True, sleep_level=2, offload_model=True, vllm_enable_lora=True)[1] == []


def test_engine_kwargs_win_but_cannot_break_the_contract():
    args, _ = engine(vllm_max_num_seqs=4, vllm_engine_kwargs={"max-num-seqs": 8})
    options = engine_options(args, lora_rank=20, max_num_seqs=2, seed=1)
    assert (options["max_num_seqs"], options["seed"], options["max_lora_rank"]) == (8, 1, 32)
    with pytest.raises(UserError, match="cannot set logprobs_mode"):
        engine_options(engine(vllm_engine_kwargs={"logprobs_mode": "raw_logits"})[0], lora_rank=0)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example.com"])
def test_an_open_address_needs_a_key(host, monkeypatch):
    monkeypatch.setenv("RLFT_API_KEY", "")
    with pytest.raises(UserError, match="--host"):
        parse_job(DeployArguments, {"model": "model", "host": host})
    monkeypatch.setenv("RLFT_API_KEY", "secret")
    assert parse_job(DeployArguments, {"model": "model", "host": host}).key == "secret"
    args = parse_job(DeployArguments, {"model": "model", "api_key": "hunter2"})
    assert "hunter2" not in f"{args} {to_dict(args)}"


def test_a_busy_port_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.26.0")
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(UserError, match="already in use"):
        deploy.run(parse_job(DeployArguments, {"model": "model", "port": other.getsockname()[1]}))


def test_a_missing_or_old_engine_gives_the_command(monkeypatch):
    with pytest.raises(UserError, match=r"not installed.*make lmdeploy"):
        require("lmdeploy")
    monkeypatch.setattr(metadata, "version", lambda _: "0.25.1")
    with pytest.raises(UserError, match=r"0\.25\.1 is installed.*pip install 'vllm>=0\.26'"):
        require("vllm")
    for name, (versions, _) in ENGINES.items():
        assert f"{name}{versions}" in Path(f"requirements/{name}.txt").read_text().split()


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_models_that_an_engine_cannot_update_are_refused_at_the_start():
    args, model = job("model"), make_model("qwen2")
    tied = get_peft_model(model, LoraConfig(target_modules=["embed_tokens"]))
    with pytest.raises(UserError, match="share a weight"):
        make_engine(args, ModelWeights(tied), make_tokenizer(), 100, Mesh())
    model.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(UserError, match=r"saved quantised.*embedded engine"):
        check_engine(args, model.config, [], max_prompt_length=100)


def test_a_server_needs_no_training_dependency():
    absent = ["peft", "trl", "datasets", "liger_kernel", "math_verify", "bitsandbytes"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "import rlft_cli.app, rlft.pipelines.deploy, rlft.engines.server.routes"
    subprocess.run([sys.executable, "-c", code], check=True)
