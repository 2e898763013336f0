import json
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from rlft.errors import RunError, UserError
from rlft.rewards.judge import Judge, read_score
from rlft.runtime.workers import Failed


def says(content):
    return 200, {"choices": [{"message": {"content": content}}]}, {}


@pytest.fixture
def server():
    """Answers with the response that it is asked to grade, unless `script` has a list of replies for that."""
    state = SimpleNamespace(seen=[], script={}, key="sesame", takes_temperature=True)

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body, headers):
            if self.headers["Authorization"] != f"Bearer {state.key}":
                status, body = 401, {"error": f"Bad key: {self.headers['Authorization']}"}
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

        def do_GET(self):
            self.send(200, {"data": [{"id": "grader"}]}, {})

        def do_POST(self):
            state.seen.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            response = json.loads(request["messages"][1]["content"])["response"]
            replies = state.script.get(response, [says(response)])
            if "temperature" in request and not state.takes_temperature:
                replies = [(400, {"error": {"message": "Unsupported value: 'temperature' does not support 0"}}, {})]
            self.send(*(replies.pop(0) if len(replies) > 1 else replies[0]))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        yield state
        http.shutdown()


def grade(url, *responses, seconds=30):
    options = dict(judge_prompt=None, judge_model=None, judge_api_key="sesame", judge_concurrency=8)
    judge = Judge(SimpleNamespace(judge_base_url=url, reward_timeout=seconds, **options))
    messages = [[{"role": "assistant", "content": text}] for text in responses]
    try:
        return judge(responses, messages, [None] * len(responses), report=lambda *_: None)
    finally:
        judge.close()


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Score: 3 at first.\n**Score:** 7.5/10", 0.75),
        ("score = 0", 0),
        ("Score: 4/5", None),
        ("Score: 11", None),
        ("<think>Score: 10? Let me", None),
    ],
)
def test_reading_a_score(reply, score):
    assert read_score(reply) == score


def test_a_row_that_the_judge_cannot_grade_is_unscored_and_counted(job, server, caplog):
    server.script = {
        "long": [(400, {"error": {"message": "maximum context length is 4096 tokens"}}, {})],
        "error": [(200, {"error": {"message": "Provider returned error"}}, {})],
        "html": [(200, "<html>", {})],
        "empty": [(200, {"choices": []}, {})],
        "parts": [says([{"type": "thinking", "thinking": "Score: 1"}, {"type": "text", "text": "Score: 6"}])],
        "busy": [(503, "", {}), (200, {"error": {"code": 429}}, {}), says("Score: 5")],
    }
    rows = [{"question": "Q", "answer": "#### 1"}]
    made = job("judge", rows=rows, judge_base_url=server.url, judge_api_key="sesame", judge_prompt="Grade the rhyme.")
    assert made.score(*server.script, "Score: 8", "Nice.") == [[None, None, None, None, 0.6, 0.5, 0.8, None]]
    assert made.rewards.metrics == {"rewards/judge/failures": 5} and "maximum context length" in caplog.text
    request = server.seen[-1]
    assert (request["model"], request["temperature"]) == ("grader", 0)
    assert "Grade the rhyme." in request["messages"][0]["content"] and "#### 1" in request["messages"][1]["content"]
    assert made.score("long", "long") == [[None, None]]

    server.key = "rotated"
    with pytest.raises(RunError, match=r"rows\.jsonl:1, the reward judge got no answer .*HTTP 401") as error:
        made.score("Score: 8")
    assert "sesame" not in str(error.value)


def test_a_wrong_key_is_refused_at_the_start(job, server):
    with pytest.raises(UserError, match="HTTP 401") as error:
        job("judge", judge_base_url=server.url, judge_model="grader", judge_api_key="hunter2")
    assert "hunter2" not in str(error.value)


def test_a_server_that_is_not_there_is_not_waited_for():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        with pytest.raises(Failed, match=r"ConnectError.*Check --judge_base_url"):
            grade(f"http://127.0.0.1:{ours.getsockname()[1]}/v1", "x")


def test_the_temperature_is_left_out_once_it_is_refused(server):
    server.takes_temperature = False
    assert grade(server.url, "Score: 8", "Score: 2") == [0.8, 0.2]
    assert ["temperature" in request for request in server.seen] == [True, False, False, False]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, as_date):
    start = time.time()
    server.script["x"] = [(429, "", {"Retry-After": formatdate(start + 2, usegmt=True) if as_date else "1"})]
    server.script["x"].append(says("Score: 8"))
    assert grade(server.url, "x") == [0.8] and time.time() - start >= 1


def test_a_wait_beyond_the_time_limit_stops_the_run(server):
    server.script["x"] = [(429, "", {"Retry-After": "3600"})]
    with pytest.raises(Failed, match=r"HTTP 429.*cannot wait 3600 s more.*--reward_timeout"):
        grade(server.url, "x")
