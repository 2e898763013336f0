"""The routes, the guard and the trainer's side over real HTTP, with the embedded engine where vLLM would be."""

import asyncio
import itertools
import signal
import threading
import time
from contextlib import ExitStack, closing

import pytest
import uvicorn
from starlette.responses import JSONResponse
from transformers import AutoModelForCausalLM

import rlft
from rlft.arguments.deploy import DeployArguments
from rlft.checkpoints.jobs import parse_job
from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.remote.engine import RemoteEngine
from rlft.engines.server import routes
from rlft.engines.server.staging import Staging
from rlft.engines.server.tools import TOOLS
from rlft.errors import RunError, UserError
from tests.engines import generate, sync
from tests.servers.helpers import ROUNDING, SAMPLING, free_port, gap, requests, update
from tests.servers.remote import KEY, RemoteContract, join, send
from tests.tiny import make_tokenizer
from tests.trainer.runs import checksum, options, read_log


class Backend:
    max_length, max_lora_rank = 512, 0

    def __init__(self, model):
        self.model, self.engine = model, EmbeddedEngine(model, make_tokenizer())
        self.completions, self.delay, self.hung, self.broken = 0, 0, False, False

    async def ping(self):
        while self.hung:
            await asyncio.sleep(0.01)

    async def set_temperature(self, temperature):
        self.temperature = temperature

    async def attach(self, handle):
        self.staging = Staging(handle)

    async def load(self):
        if self.broken:
            raise MemoryError("out of memory")
        self.model.load_state_dict(self.staging.tensors)
        sync(self.engine)

    async def complete(self, request, adapter):
        await asyncio.sleep(self.delay)
        await self.ping()
        self.completions += 1
        return self.engine.generate_all([request])[0]


class LocalServer:
    def __init__(self, model_dir, port=None, key=KEY):
        self.port, model = port or free_port(), AutoModelForCausalLM.from_pretrained(model_dir, use_kernels=False)
        self.url, self.backend = f"http://127.0.0.1:{self.port}", Backend(model)
        args = parse_job(DeployArguments, {"model": model_dir, "api_key": key})
        app = routes.Server(
            args, model.config, self.backend, JSONResponse("the engine's own route"), parses_tools=False
        )
        self.server = uvicorn.Server(uvicorn.Config(app, port=self.port, lifespan="off", log_level="critical"))
        self.thread = threading.Thread(target=self.server.run, daemon=True)
        self.thread.start()
        while not self.server.started and self.thread.is_alive():
            time.sleep(0.01)

    def close(self):
        self.backend.hung, self.server.should_exit = False, True
        self.thread.join()


@pytest.fixture
def start(model_dir):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(LocalServer(model_dir, **settings)))


class TestContract(RemoteContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def server(model_dir):
        with closing(LocalServer(model_dir)) as server:
            yield server


def test_servers_share_the_groups(model_dir, start):
    servers = [start(), start()]
    model, engine = join(model_dir, *servers)
    update(model)
    sync(engine)
    assert gap(model, engine, batch=requests([5, 6, 7], group=3)) < ROUNDING
    assert [server.backend.completions for server in servers] == [6, 3]


@pytest.mark.parametrize("during", ["sync", "generate"])
def test_a_restarted_server_gets_the_weights_again(model_dir, start, during):
    first = start()
    model, engine = join(model_dir, first)
    update(model)
    sync(engine)
    first.close()
    restart = threading.Timer(0.3, start, kwargs={"port": first.port})
    restart.start()
    if during == "sync":
        update(model)
        sync(engine)
    assert gap(model, engine) < ROUNDING
    restart.join()


def test_a_slow_rollout_outlasts_the_timeout_but_a_hung_one_does_not(model_dir, start, monkeypatch):
    monkeypatch.setattr(routes, "HEARTBEAT_SECONDS", 0.05)
    server = start()
    model, engine = join(model_dir, server)
    sync(engine)
    engine.servers[0].client.timeout, server.backend.delay = 1, 1.5
    assert gap(model, engine, batch=requests([5], group=1)) < ROUNDING
    server.backend.hung = True
    with pytest.raises(RunError, match="paused or hung"):
        generate(engine, requests([5], group=1), SAMPLING)


def test_an_update_waits_for_the_rollout_before_it(model_dir, start):
    server = start()
    model, engine = join(model_dir, server)
    newer, other = join(model_dir, server)
    sync(engine)
    update(newer)
    server.backend.delay = 1
    takeover = threading.Timer(0.3, sync, [other])
    takeover.start()
    assert gap(model, engine) < ROUNDING
    takeover.join()
    server.backend.delay = 0
    assert gap(newer, other) < ROUNDING


def test_nothing_samples_after_a_failed_load(model_dir, start):
    server = start()
    model, engine = join(model_dir, server)
    server.backend.broken = True
    with pytest.raises(RunError, match="out of memory"):
        sync(engine)
    assert send(server, "POST", "/v1/completions").status_code == 503
    server.backend.broken = False
    assert gap(model, engine) < ROUNDING
    assert send(server, "POST", "/v1/completions").status_code == 200


def test_calls_that_no_parser_reads_are_refused_with_a_flag_that_exists(start):
    server = start()
    for path in ("/v1/chat/completions", "/v1/responses"):
        refusal = send(server, "POST", path, json={"tools": TOOLS})
        assert refusal.status_code == 400 and "--tool_call_parser" in refusal.json()["error"]["message"]
    for body in ({"tools": TOOLS, "tool_choice": "none"}, {"tools": []}, [1]):
        assert send(server, "POST", "/v1/chat/completions", json=body).json() == "the engine's own route"


def test_a_web_page_cannot_reach_a_keyless_server(start):
    server = start(key=None)
    for headers in [{"origin": "https://example.com"}, {"origin": "null"}, {"host": "example.com"}, {"host": "["}]:
        assert send(server, "POST", "/rlft/staging", None, headers).status_code == 403
    for host in ["localhost:1", "127.0.0.1", "[::1]:8000"]:
        assert send(server, "GET", "/rlft/info", None, {"host": host}).status_code == 200


def train(model_dir, folder, server, **overrides):
    remote = {"use_vllm": True, "vllm_server_base_url": [server.url], "vllm_server_api_key": KEY}
    return rlft.rlhf(**options(model_dir, folder, **remote | overrides))


def test_training_keeps_the_key_out_of_its_files(model_dir, start, tmp_path):
    result = train(model_dir, tmp_path, start(), max_steps=2)
    assert [line["rollout/logprob_gap"] < ROUNDING for line in read_log(result.folder)] == [True, True]
    assert not any(KEY.encode() in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())


def test_a_rollout_that_is_lost_during_the_update_is_sampled_again(model_dir, start, tmp_path, monkeypatch):
    servers, calls, step = [start()], itertools.count(1), RemoteEngine.step

    def restart_once(engine, new):
        if next(calls) == 2:
            servers[0].close()
            servers.append(start(port=servers[0].port))
        return step(engine, new)

    monkeypatch.setattr(RemoteEngine, "step", restart_once)
    folder = train(model_dir, tmp_path, servers[0], async_generate=True, max_steps=3).folder
    log = read_log(folder)
    assert [line["rollout/staleness"] for line in log] == [0, 0, 1] and log[1]["rollout/logprob_gap"] < ROUNDING
    assert len({line["prompt"] for line in read_log(folder, "completions.jsonl")}) == 6


def test_no_rollout_is_sampled_ahead_that_no_step_takes(model_dir, start, tmp_path):
    """Each of the two steps takes two rollouts and a half."""
    sizes = []

    def reward(completion_ids, **_):
        sizes.append(len(completion_ids))
        return checksum(completion_ids)

    batch = dict(per_device_train_batch_size=4, gradient_accumulation_steps=5, steps_per_generation=2, max_steps=2)
    held_out = dict(split_dataset_ratio=0.05, num_generations_eval=1)  # an evaluation waits for all rollouts
    train(model_dir, tmp_path, start(), async_generate=True, reward_funcs=[reward], **batch, **held_out)
    assert sizes.count(8) == 5


def test_a_run_that_is_told_to_stop_does_not_wait_for_a_dead_server(model_dir, start, tmp_path, monkeypatch):
    server, load = start(), RemoteEngine.load_weights

    def preempt_both(engine):
        if engine.joined:
            server.close()
            signal.raise_signal(signal.SIGTERM)
        load(engine)

    monkeypatch.setattr(RemoteEngine, "load_weights", preempt_both)
    with pytest.raises(RunError, match="cannot be reached") as raised:
        train(model_dir, tmp_path, server, max_steps=2, vllm_server_timeout=30)
    assert "did not answer within" not in str(raised.value) and (tmp_path / "run" / "checkpoint-1").is_dir()


def test_a_server_is_checked_before_the_run_begins(model_dir, start, tmp_path):
    server = start()
    with pytest.raises(UserError, match="refused the key"):
        train(model_dir, tmp_path, server, vllm_server_api_key="wrong")
    with pytest.raises(UserError, match=r"takes 512 tokens.*--vllm_max_model_len 533"):
        train(model_dir, tmp_path, server, max_completion_length=500)
    server.close()
    with pytest.raises(RunError, match="did not answer within --vllm_server_timeout"):
        train(model_dir, tmp_path, server, vllm_server_timeout=0.2)
    assert not (tmp_path / "run").exists()
