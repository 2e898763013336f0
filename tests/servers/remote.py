"""What any server owes a trainer, as tests. A subclass gives the fixture `server`, started with KEY."""

import json
from contextlib import closing
from dataclasses import asdict, replace

import httpx
import pytest

from rlft.engines.remote import connection
from rlft.engines.server import protocol
from rlft.engines.server.protocol import Slot, TensorTable
from rlft.engines.server.staging import new_version, table_of
from rlft.errors import RunError, UserError
from rlft.model.weights import policy_weights
from tests.engines import generate, make_request, sync
from tests.servers.contract import Contract
from tests.servers.helpers import ROUNDING, SAMPLING, assert_follows_updates, gap, policy_and_engine, requests, update

KEY = "k3y-that-is-never-logged"


def join(model_dir, *servers, **options):
    defaults = {"vllm_server_base_url": [server.url for server in servers], "vllm_server_api_key": KEY}
    return policy_and_engine(model_dir, **defaults | options)


def send(server, method, path, key=KEY, headers=(), **request):
    headers = {**({"authorization": f"Bearer {key}"} if key else {}), **dict(headers)}
    return httpx.request(method, server.url + path, headers=headers, trust_env=False, timeout=60, **request)


def as_if_on_another_machine(monkeypatch):
    """The trainer then finds no such memory, and its buckets are small enough to split tensors."""
    staging = connection.Staging.__init__
    monkeypatch.setattr(protocol, "BUCKET_BYTES", 100_003)

    class Elsewhere(connection.Staging):
        def __init__(self, handle, pin):
            staging(self, replace(handle, token="of another machine"), pin)

    monkeypatch.setattr(connection, "Staging", Elsewhere)


class RemoteContract(Contract):
    @pytest.fixture
    def pair(self, model_dir, server):
        model, engine = join(model_dir, server)
        with closing(engine):
            yield model, engine

    def test_shares_memory_on_one_machine(self, pair):
        sync(pair[1])
        assert isinstance(pair[1].servers[0].sink, connection.Staging)

    def test_streams_to_another_machine(self, pair, monkeypatch):
        as_if_on_another_machine(monkeypatch)
        assert_follows_updates(*pair)
        assert isinstance(pair[1].servers[0].sink, connection.Upload)

    def test_lora_after_another_run_changed_the_weights(self, pair, model_dir, server):
        update(pair[0])
        sync(pair[1])
        model, engine = join(model_dir, server, tuner_type="lora")
        with closing(engine):
            assert_follows_updates(model, engine)
            assert engine.sends_adapter == bool(send(server, "GET", "/rlft/info").json()["max_lora_rank"])

    def test_a_new_trainer_takes_over(self, pair, model_dir, server):
        sync(pair[1])
        model, engine = join(model_dir, server)
        with closing(engine):
            sync(engine)
            update(pair[0])
            for call in (lambda: sync(pair[1]), lambda: generate(pair[1], requests(), SAMPLING)):
                with pytest.raises(RunError, match="taken over by another trainer"):
                    call()
            assert gap(model, engine) < ROUNDING

    def test_a_wrong_key_changes_nothing(self, pair, model_dir, server):
        sync(pair[1])
        model, engine = join(model_dir, server, vllm_server_api_key="wrong")
        update(model)
        with closing(engine), pytest.raises(RunError, match="refused the key"):
            sync(engine)
        assert gap(*pair) < ROUNDING

    def test_malformed_updates_change_nothing(self, pair, server):
        model, engine = pair
        sync(engine)
        first, *rest = table_of(policy_weights(model), adapter=False).slots
        token = engine.servers[0].token
        factor = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
        layouts = [
            TensorTable(tuple(rest), False),
            TensorTable((first, first, *rest), False),
            TensorTable((replace(first, shape=(2**40, 2**20)), *rest), False),
            TensorTable((replace(first, dtype="load"), *rest), False),
            TensorTable((first, Slot("extra", "float32", (1,)), *rest), False),
            TensorTable((), True),
            TensorTable((Slot(factor, "float32", (4, 128)),), True),
            TensorTable((Slot(factor, "float32", (2**30, 128)),), True),
        ]
        attempts = [
            *(("POST", "/rlft/staging", json.dumps(asdict(layout))) for layout in layouts),
            ("POST", "/rlft/staging", b"\x80\x04not json"),
            ("POST", "/rlft/staging", "[" * 100_000),
            ("PUT", f"/rlft/staging/{token}?offset=7", b"x"),
            ("PUT", f"/rlft/staging/{token}?offset=0", b"x" * 2**23),
            ("POST", "/rlft/commit", json.dumps({"token": token, "version": new_version()})),
            ("POST", "/rlft/commit", "{}"),
        ]
        assert {send(server, method, path, content=body).status_code for method, path, body in attempts} == {400}
        assert gap(model, engine) < ROUNDING

    @pytest.mark.parametrize("streamed", [False, True])
    def test_half_an_update_is_never_served(self, pair, server, monkeypatch, streamed):
        model, engine = pair
        if streamed:
            as_if_on_another_machine(monkeypatch)
        sync(engine)
        (line,) = engine.servers
        for name, tensor in list(policy_weights(model))[:10]:
            line.write(name, tensor + 1)
        assert send(server, "POST", "/rlft/commit", json={"token": line.token, "version": new_version()}).is_error
        assert gap(model, engine) < ROUNDING

    @pytest.mark.parametrize(
        "prompt, sampling",
        [((), {}), ((-1,), {}), ((10**6,), {}), ((5,) * 5000, {}), ((5,), {"temperature": -1}), ((5,), {"top_p": 0})],
    )
    def test_a_bad_rollout_is_refused(self, pair, prompt, sampling):
        model, engine = pair
        sync(engine)
        with pytest.raises(RunError, match="answered 400"):
            generate(engine, [make_request(prompt, 0)], replace(SAMPLING, **sampling))
        assert gap(model, engine, replace(SAMPLING, top_k=10**6)) < ROUNDING

    def test_the_key_guards_all_but_health(self, server):
        paths = ["/rlft/info", "/rlft/commit", "/v1/models", "/v1/completions", "/metrics", "/invocations", "/docs"]
        for path in [*paths, "/health/", "/health/x", "//health"]:
            for method, key in [("GET", None), ("POST", KEY[:-1]), ("OPTIONS", None)]:
                assert send(server, method, path, key).status_code == 401
        assert send(server, "GET", "/health", key=None).status_code == 200

    def test_routes_that_change_the_engine_are_closed(self, server):
        for path in ["/update_weights", "/collective_rpc", "/sleep", "/v1/load_lora_adapter", "/scale_elastic_ep"]:
            assert send(server, "POST", path, json={}).status_code == 404

    def test_a_huge_request_is_refused(self, server):
        chunks = (bytes(2**20) for _ in range(protocol.BODY_LIMIT // 2**20 + 1))
        assert send(server, "POST", "/v1/completions", content=chunks).status_code == 413

    def test_another_model_is_named(self, pair):
        model, engine = pair
        model.config.rms_norm_eps = 0.25
        with pytest.raises(UserError, match=r"another model.*rms_norm_eps.*0\.25"):
            engine.servers[0].meet(model.config)
