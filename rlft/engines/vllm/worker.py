"""What rlft adds to each vLLM worker. These methods are called by name, through `collective_rpc`."""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from pydantic import TypeAdapter
from safetensors.torch import save_file
from torch import Tensor, nn
from vllm.config import set_current_vllm_config

from rlft.engines.server.protocol import Handle
from rlft.engines.server.staging import Staging
from rlft.engines.vllm.settings import SERVER_PID, adapter_request


class Extension:
    """vLLM makes this a base class of its worker, which is what `self` is."""

    rlft_staging: Staging | None = None

    def rlft_set_temperature(self: Any, temperature: float) -> None:
        """vLLM reports log-probs either before the temperature, or after top-p and top-k as well.

        With the logits divided before its sampler sees them, the former are what training needs.
        """
        model = self.get_model()
        vars(model).pop("compute_logits", None)
        if temperature != 1:
            plain = model.compute_logits
            model.compute_logits = lambda *args, **kwargs: plain(*args, **kwargs).float().div_(temperature)

    @torch.no_grad()
    def rlft_load(self: Any, tensors: Iterable[tuple[str, Tensor]], adapter: bool) -> None:
        """Take all of the model's weights, or an adapter. The caller sees to the prefix cache."""
        if adapter:
            with TemporaryDirectory() as folder:  # the one way in that every release has
                _save_adapter(dict(tensors), Path(folder))
                self.add_lora(adapter_request(folder, load_inplace=True))
            return
        weights = ((name, tensor.to(self.device, non_blocking=True)) for name, tensor in tensors)
        config = self.model_config
        with _without_lora_layers(self.get_model()) as model, set_current_vllm_config(self.vllm_config):
            if config.quantization or config.is_moe or config.use_mla or config.is_hybrid:
                if self.device.type == "cpu":
                    _forget_moe_kernels(model)
                self.reload_weights(weights_iterator=weights)  # slower, but repacks them for their kernels
            else:
                model.load_weights(weights)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def rlft_detach(self) -> None:
        staging, self.rlft_staging = self.rlft_staging, None
        if staging:
            staging.close()

    def rlft_attach(self: Any, handle: str) -> None:
        self.rlft_detach()
        self.rlft_staging = Staging(TypeAdapter(Handle).validate_json(handle), pin=self.device.type == "cuda")

    def rlft_load_staged(self: Any) -> None:
        self.rlft_load(self.rlft_staging.tensors.items(), self.rlft_staging.handle.table.adapter)

    def rlft_ping(self) -> None:
        """Returns between two steps of the engine, and so only while it makes progress."""


def _exit_with(server_pid: int) -> None:
    """A server that is killed outright cannot stop its workers, which would keep the GPU's memory."""
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_pid)
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


if SERVER_PID in os.environ:  # a worker imports this module before it loads the model, and takes calls only after
    threading.Thread(target=_exit_with, args=(int(os.environ[SERVER_PID]),), daemon=True).start()


def _save_adapter(factors: dict[str, Tensor], folder: Path) -> None:
    rank = max(len(factor) for name, factor in factors.items() if ".lora_A." in name)
    targets = sorted({name.split(".")[-3] for name in factors})
    config = {"r": rank, "lora_alpha": rank, "target_modules": targets}  # the factors carry their scale
    (folder / "adapter_config.json").write_text(json.dumps(config))
    copies = {name: factor.to("cpu", copy=True) for name, factor in factors.items()}
    save_file(copies, folder / "adapter_model.safetensors")


def _forget_moe_kernels(model: nn.Module) -> None:
    """On a CPU, vLLM packs experts only when it builds their kernel, and a reload would leave them unpacked."""
    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        if getattr(method, "moe_kernel", None):
            method.moe_kernel = None


@contextmanager
def _without_lora_layers(model: nn.Module) -> Iterator[Any]:
    """Older releases do not find a checkpoint's weights inside their own LoRA wrappers."""
    wrappers = {name: layer for name, layer in model.named_modules() if "base_layer" in dict(layer.named_children())}
    for name, layer in wrappers.items():
        model.set_submodule(name, layer.get_submodule("base_layer"))
    try:
        yield model
    finally:
        for name, layer in wrappers.items():
            model.set_submodule(name, layer)
