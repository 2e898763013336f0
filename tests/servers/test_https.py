"""`rlft deploy` with real vLLM behind a self-signed certificate. Its model has LongRoPE, at vLLM's default context."""

import subprocess
from contextlib import closing

import httpx
import pytest

import rlft
from rlft.errors import UserError
from tests.model.test_longrope import longrope
from tests.servers.helpers import ROUNDING, Deployment, save_wide_model
from tests.servers.remote import KEY
from tests.trainer.runs import options, read_log

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return save_wide_model(tmp_path_factory.mktemp("models") / "phi3", "phi3", **longrope(64, head_dim=64))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "certificate"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=rlft -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", path, "-keyout", f"{path}.key"], check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def server(model_dir, certificate):
    flags = "--model", model_dir, "--api_key", KEY
    with closing(Deployment(certificate.with_name("log"), *flags, certificate=certificate)) as server:
        yield server.wait()


@pytest.fixture
def job(model_dir, server, tmp_path):
    return options(model_dir, tmp_path, use_vllm=True, vllm_server_base_url=[server.url], vllm_server_api_key=KEY)


def test_a_trainer_that_trusts_the_certificate_trains(job, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    log = read_log(rlft.rlhf(**job | {"max_steps": 2}).folder)
    assert [line["rollout/logprob_gap"] < ROUNDING for line in log] == [True, True]


def test_one_that_does_not_is_told_so_at_once(job):
    with pytest.raises(UserError, match="SSL_CERT_FILE"):
        rlft.rlhf(**job)


def test_chats_are_served_over_https_alone(server):
    chat = {"model": "phi3", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    with httpx.Client(headers={"authorization": f"Bearer {KEY}"}, verify=server.trust, trust_env=False) as client:
        assert client.post(f"{server.url}/v1/chat/completions", json=chat, timeout=60).json()["choices"]
        with pytest.raises(httpx.TransportError):
            client.post(f"http://127.0.0.1:{server.port}/v1/chat/completions", json=chat)
