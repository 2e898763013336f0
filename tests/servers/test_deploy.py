"""`rlft deploy` with real vLLM."""

import json
import re
import signal
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import rlft
from rlft.engines.server.tools import CALL, CHAT, TOOLS
from rlft.errors import RunError
from rlft.model.adapters import attach_adapter
from rlft.runtime.workers import in_background
from tests.distributed.processes import wait_for
from tests.engines import generate, sync
from tests.servers.helpers import ROUNDING, SAMPLING, Deployment, gap, requests, update
from tests.servers.remote import KEY, RemoteContract, join, send
from tests.tiny import END, EOS, make_tokenizer
from tests.trainer.runs import checksum, options, read_log

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    log = tmp_path_factory.mktemp("deploy") / "log"
    with closing(Deployment(log, "--model", model_dir, "--api_key", KEY, "--vllm_enable_lora", "true")) as server:
        yield server.wait()
    assert KEY not in log.read_text()


def remote_options(model_dir, folder, server, **overrides):
    remote = {"use_vllm": True, "vllm_server_port": [server.port], "vllm_server_api_key": KEY}
    return options(model_dir, folder, **remote | overrides)


def workers(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_gone(processes):
    def alive():
        return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 60
    while alive() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert processes and not alive()


class TestContract(RemoteContract):
    def test_openai_clients_get_their_own_temperature(self, pair, server):
        model, engine = pair
        sync(engine)
        rollout = in_background(gap, model, engine, replace(SAMPLING, max_tokens=64))
        body = {"model": "llama", "prompt": [5, 6, 7], "max_tokens": 1, "temperature": 0, "logprobs": 1}
        expected = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1).max().item()
        for _ in range(5):
            (choice,) = send(server, "POST", "/v1/completions", json=body).json()["choices"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-4)
        assert rollout.result() < ROUNDING

    def test_a_chat_with_tools_gets_the_call_that_the_model_was_taught(self, pair, server):
        from openai import OpenAI

        model, engine = pair
        chat = {"model": "llama", "messages": CHAT[:1], "tools": TOOLS}
        prompt = send(server, "POST", "/tokenize", json=chat).json()["tokens"]
        assert json.dumps(TOOLS[0]) in make_tokenizer().decode(prompt)
        reply = make_tokenizer().encode(f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call></s>")
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in range(40):
            model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        sync(engine)

        ask = partial(OpenAI(base_url=f"{server.url}/v1", api_key=KEY).chat.completions.create, temperature=0)
        (choice,) = ask(**chat, max_tokens=99).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, call.function.arguments) == (
            "tool_calls",
            "probe",
            '{"x": 1}',
        )
        deltas = [part.choices[0].delta for part in ask(**chat, max_tokens=99, stream=True)]
        assert "".join(call.function.arguments or "" for each in deltas for call in each.tool_calls or ()) == '{"x": 1}'
        chat["messages"] = [CHAT[0], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "1729"}]
        assert ask(**chat, max_tokens=1).usage.prompt_tokens > len(prompt) + len(reply)

    def test_a_refusal_names_no_flag_that_rlft_lacks(self, server):
        body = {"model": "llama", "messages": CHAT[:1], "chat_template": "x"}
        message = send(server, "POST", "/v1/chat/completions", json=body).json()["error"]["message"]
        assert "trust_request_chat_template" in message and re.findall(r"--[\w-]+", message) == ["--vllm_engine_kwargs"]

    def test_an_adapter_of_too_high_a_rank_is_merged(self, model_dir, server):
        model, engine = join(model_dir, server, tuner_type="lora", lora_rank=32)
        with closing(engine):
            update(model)
            sync(engine)
            assert gap(model, engine) < ROUNDING and not engine.sends_adapter


@pytest.mark.parametrize("paused", ["server", "worker"])
def test_a_paused_server_ends_the_run_and_serves_the_next(model_dir, server, tmp_path, paused):
    stopped, calls = [psutil.Process(server.process.pid)] if paused == "server" else workers(server), []

    def pause_at_the_second_step(completion_ids, **_):
        calls.append(len(completion_ids))
        for process in stopped if calls.count(8) == 2 else ():
            process.suspend()
        return checksum(completion_ids)

    job = remote_options(model_dir, tmp_path, server, max_steps=9, vllm_server_timeout=8)
    try:
        with pytest.raises(RunError, match="paused or hung"):
            rlft.rlhf(**job | {"reward_funcs": [pause_at_the_second_step]})
    finally:
        for process in stopped:
            process.resume()
    assert (tmp_path / "run" / "checkpoint-2").is_dir()
    model, engine = join(model_dir, server)
    with closing(engine):
        sync(engine)
        assert gap(model, engine) < ROUNDING


def test_a_server_that_is_killed_as_it_starts_leaves_no_worker(model_dir, tmp_path):
    with closing(Deployment(tmp_path / "log", "--model", model_dir)) as starting:
        wait_for(lambda: "Initializing a V1 LLM engine" in starting.log.read_text())
        children = workers(starting)
        starting.process.kill()
        assert_gone(children)


def test_kill_restart_and_chat_with_a_trained_adapter(model_dir, server, tmp_path):
    """Last, since it kills the shared server. Its successor serves a run's result, on the same port."""
    from openai import OpenAI

    job = remote_options(model_dir, tmp_path, server, tuner_type="lora", system="Be {{ brief }}.", learning_rate=3)
    run = rlft.rlhf(**job).folder
    assert read_log(run)[0]["rollout/logprob_gap"] < ROUNDING
    model, engine = join(model_dir, server)
    update(model)
    sync(engine)

    children = workers(server)
    rollout = in_background(generate, engine, requests([5], group=64), replace(SAMPLING, max_tokens=900))
    engine.servers[0].timeout = 1
    time.sleep(1)
    server.process.kill()
    with pytest.raises(RunError, match="did not answer within"):
        rollout.result()
    assert_gone(children)

    ends = run / "last" / "generation_config.json"
    ends.write_text(json.dumps({"eos_token_id": [EOS, END]}))
    with closing(Deployment(tmp_path / "log", "--adapters", run, port=server.port)) as successor:
        client = OpenAI(base_url=f"{successor.wait().url}/v1", api_key="none")
        question = [{"role": "user", "content": "hi"}]
        reply = client.chat.completions.create(
            model=client.models.list().data[0].id, messages=question, max_tokens=1, temperature=0, logprobs=True
        )
        chat = [{"role": "system", "content": "Be {{ brief }}."}, *question]
        ids = make_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        base = AutoModelForCausalLM.from_pretrained(model_dir)
        before = base(ids).logits[0, -1].log_softmax(-1).max().item()
        after = attach_adapter(base, str(run / "last"))(ids).logits[0, -1].log_softmax(-1).max().item()
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(after, abs=1e-4) != before
        ended = client.chat.completions.create(model="llama", messages=question, max_tokens=5, logit_bias={END: 100})
        assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)

        engine.servers[0].timeout = 60
        assert gap(model, engine) < ROUNDING  # the trainer sends its weights again by itself
        engine.close()
        children = workers(successor)
        successor.process.send_signal(signal.SIGTERM)
        successor.process.wait(60)
        assert_gone(children)
