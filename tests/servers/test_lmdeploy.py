"""`rlft deploy --infer_backend lmdeploy`, in the environment of `make lmdeploy`."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from tests.servers.helpers import DTYPE, Deployment
from tests.servers.remote import KEY, RemoteContract, send
from tests.tiny import make_tokenizer

PYTHON = os.environ.get("LMDEPLOY_PYTHON", ".venv-lmdeploy/bin/python")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not Path(PYTHON).exists(), reason="needs `make lmdeploy`")]


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    flags = ["--model", model_dir, "--infer_backend", "lmdeploy", "--api_key", KEY, "--system", "Be brief."]
    flags += ["--torch_dtype", DTYPE, "--lmdeploy_cache_max_entry_count", 0.01]
    with closing(Deployment(tmp_path_factory.mktemp("lmdeploy") / "log", *flags, python=PYTHON)) as server:
        yield server.wait()


class TestContract(RemoteContract):
    def test_a_chat_gets_the_system_prompt(self, server):
        question = [{"role": "user", "content": "hi"}]
        reply = send(
            server, "POST", "/v1/chat/completions", json={"model": "llama", "messages": question, "max_tokens": 4}
        )
        chat = [{"role": "system", "content": "Be brief."}, *question]
        expected = make_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert reply.json()["usage"]["prompt_tokens"] == len(expected)
