"""A trainer's line to one server."""

import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Any

import httpx
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rlft.arguments.engine import API_KEY_VARIABLE, EngineArguments
from rlft.engines.engine import Completion, Sampling
from rlft.engines.server import protocol
from rlft.engines.server.protocol import Handle, Info, SharedPrompt, TensorTable
from rlft.engines.server.staging import Staging, padded
from rlft.engines.vllm.settings import check_vllm_context
from rlft.errors import RunError, ServerLost, UserError
from rlft.runtime.signals import STOPPING

POLL_SECONDS = 0.5
REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: f"refused the key. Give its --api_key as --vllm_server_api_key or ${API_KEY_VARIABLE}.",
    HTTPStatus.NOT_FOUND: "takes no weights. Start it with `rlft deploy`, not with the engine's own command.",
}


def connect(args: EngineArguments) -> list["Connection"]:
    return [Connection(url, args.server_key, args.vllm_server_timeout) for url in args.server_urls]


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.client = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,  # between two signs of life
            limits=httpx.Limits(keepalive_expiry=1),  # below the server's, so that no connection closes under a request
            verify=ssl.create_default_context(),
            trust_env=False,  # a proxy that is set for the web must not get the weights or the key
        )
        self.token = ""
        self.sink: Staging | Upload = Upload(self)

    def meet(self, config: PreTrainedConfig) -> Info:
        """Wait for the server, which may be starting or restarting, and check that it has the trainer's model."""
        answer = self._wait()
        if answer.get("protocol") != protocol.PROTOCOL:
            raise UserError(f"The server at {self.url} runs another version of rlft. Install the same one on both.")
        info = Info(**answer)
        for name, ours in protocol.architecture(config).items():
            if (theirs := info.architecture.get(name, ours)) != ours:
                raise UserError(
                    f"The server at {self.url} has another model, {info.model!r}: its {name} is {theirs!r}, and the "
                    f"trainer's is {ours!r}. Start `rlft deploy` with the trainer's --model."
                )
        if info.backend == "vllm":
            check_vllm_context(config, info.max_length, f"Start the server at {self.url} with")
        return info

    def check_context(self, info: Info, max_length: int) -> None:
        if info.max_length < max_length:
            flag = "--lmdeploy_session_len" if info.backend == "lmdeploy" else "--vllm_max_model_len"
            raise UserError(
                f"The server at {self.url} takes {info.max_length} tokens, but a prompt and its completion need up to "
                f"{max_length}. Start `rlft deploy` with {flag} {max_length}, or lower the trainer's --max_length or "
                "--max_completion_length."
            )

    def _wait(self) -> dict:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return self.call("GET", "/rlft/info", timeout=max(deadline - time.monotonic(), POLL_SECONDS))
            except ServerLost as error:
                if STOPPING.is_set():  # the server was pre-empted too, and the time that is left is for saving
                    raise RunError(str(error)) from None
                if time.monotonic() >= deadline:
                    raise RunError(
                        f"{error} It did not answer within --vllm_server_timeout ({self.timeout:g} s). "
                        "Start it with `rlft deploy`, and check the address."
                    ) from None
                time.sleep(POLL_SECONDS)

    def stage(self, table: TensorTable) -> None:
        """Take the server over, and have it make room for updates of this table."""
        self._release()
        handle = replace(Handle(**self.call("POST", "/rlft/staging", json=asdict(table))), table=table)
        self.token = handle.token
        with suppress(OSError):  # on another machine
            self.sink = Staging(handle, pin=torch.cuda.is_available())

    def write(self, name: str, tensor: Tensor) -> None:
        self.sink.write(name, tensor)

    def commit(self, version: str) -> None:
        self.sink.finish(version)
        self.call("POST", "/rlft/commit", json=asdict(protocol.Commit(self.token, version)))

    def generate(self, version: str, sampling: Sampling, groups: Sequence[SharedPrompt]) -> list[Completion]:
        rollout = {"version": version, "sampling": vars(sampling), "groups": [vars(group) for group in groups]}
        return [Completion(**each) for each in self.call("POST", "/rlft/generate", json=rollout)["completions"]]

    def close(self) -> None:
        self._release()
        self.client.close()

    def call(self, method: str, path: str, **request: Any) -> dict:
        server = f"The server at {self.url}"
        try:
            response = self.client.request(method, path, **request)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise RunError(
                f"{server} is paused or hung: it made no progress within --vllm_server_timeout ({self.timeout:g} s)."
            ) from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # waiting would not help
                raise UserError(
                    f"{server} has a certificate that is not trusted ({error}). "
                    "Set SSL_CERT_FILE to it or to its authority's, and use a host name that it lists."
                ) from None
            raise ServerLost(
                f"{server} cannot be reached ({str(error).rstrip('.') or type(error).__name__})."
            ) from None
        try:
            answer = dict(response.json())
            status, message = (answer["error"]["code"], answer["error"]["message"]) if "error" in answer else (0, "")
        except (ValueError, TypeError, KeyError):
            answer, status, message = {}, 0, ""
        status = status if isinstance(status, int) and status else response.status_code
        if status == HTTPStatus.OK and answer.keys() != {"error"}:
            return answer
        if status in REFUSALS:
            raise UserError(f"{server} {REFUSALS[status]}")
        if status == protocol.TAKEN:
            raise RunError(f"{server} was taken over by another trainer. Give each run a server of its own.")
        kind = ServerLost if status == protocol.FORGOTTEN or status >= HTTPStatus.INTERNAL_SERVER_ERROR else RunError
        raise kind(f"{server} answered {status}: {str(message)[:1000]!r}.")

    def _release(self) -> None:
        if isinstance(self.sink, Staging):
            self.sink.close()
        self.sink = Upload(self)


class Upload:
    """Fills the staging memory over HTTP, one bucket at a time."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.bucket = connection, torch.empty(protocol.BUCKET_BYTES, dtype=torch.uint8)
        self.sent = self.filled = 0

    def write(self, name: str, tensor: Tensor) -> None:
        data = tensor.reshape(-1).view(torch.uint8)
        self._append(data)
        self._append(torch.zeros(padded(len(data)) - len(data), dtype=torch.uint8))

    def finish(self, version: str) -> None:
        self._append(torch.tensor(list(version.encode()), dtype=torch.uint8))
        self._flush()
        self.sent = 0

    def _append(self, data: Tensor) -> None:
        while len(data):
            size = min(len(data), len(self.bucket) - self.filled)
            self.bucket[self.filled : self.filled + size].copy_(data[:size])
            self.filled, data = self.filled + size, data[size:]
            if self.filled == len(self.bucket):
                self._flush()

    def _flush(self) -> None:
        path, content = f"/rlft/staging/{self.connection.token}", self.bucket[: self.filled].numpy().tobytes()
        self.connection.call("PUT", path, params={"offset": self.sent}, content=content)
        self.sent, self.filled = self.sent + self.filled, 0
