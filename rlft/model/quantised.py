"""Quantised weights: how they are loaded so that they can be trained, and saved as plain ones."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from rlft.arguments.model import ModelArguments
from rlft.errors import UserError

_SCALES = ("_scale_inv", "_scale")
_BOOKKEEPING = re.compile(r".*(_scale_inv|(weight|input|activation|[kv])_scale)")


def stored_quantisation(config: PreTrainedConfig) -> dict[str, Any]:
    return next(filter(None, (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))), {})


def quantisation_for(args: ModelArguments, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """The `quantization_config` to load with, or None."""
    if not (stored := stored_quantisation(config)):
        return args.quant_method and BitsAndBytesConfig(
            load_in_4bit=args.quant_bits == 4,
            load_in_8bit=args.quant_bits == 8,
            bnb_4bit_quant_type=args.bnb_4bit_quant_type,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=True,
        )
    if args.quant_method and not stored.get(f"load_in_{args.quant_bits}bit"):
        raise UserError(f"{args.model!r} is stored quantised in another way. Leave out --quant_method.")
    try:
        settings = AutoQuantizationConfig.from_dict(dict(stored))
    except ValueError:  # transformers would load the raw codes as if they were weights
        settings = None
    if settings is None or stored.get("transform_config"):
        raise UserError(f"Cannot read how {args.model!r} is quantised. Give the unquantised model.")
    if not hasattr(settings, "dequantize"):
        return None
    settings.dequantize = True  # the kernels of FP8 and MXFP4 have no backward pass
    return settings


def finish_loading(model: PreTrainedModel, dtype: torch.dtype, was_stored_quantised: bool) -> None:
    for module in model.modules():
        # In eval mode bitsandbytes would repack 4-bit weights on a CPU into a form that passes no gradient back.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "quantization_scheme"):  # compressed-tensors would go on rounding the layer's inputs
            from compressed_tensors.quantization import QuantizationMetadata

            QuantizationMetadata.clear_quantization(module)
            vars(module).pop("forward", None)
    if was_stored_quantised and not getattr(model, "is_quantized", False):
        for weight in model.parameters():  # MXFP4 is always dequantised to bfloat16
            if weight.dtype != torch.float32:  # which a model may ask for
                weight.data = weight.data.to(dtype)


def check_trainable(model: PreTrainedModel) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.is_trainable:
        raise UserError(f"This model's {_method(model)} weights pass no gradient back. Give the unquantised model.")


def why_never_plain(model: PreTrainedModel, unloaded: dict[str, Tensor]) -> str | None:
    """What keeps a model from being saved whole and unquantised. Old models store attention's mask as `bias`."""
    if getattr(model, "is_quantized", False) and _method(model) != "bitsandbytes":
        return f"its {_method(model)} weights cannot be dequantised"
    for name, tensor in unloaded.items():
        is_code = tensor.ndim > 1 and (tensor.itemsize == 1 or tensor.dtype == torch.int32)
        is_read = name.endswith(".bias") or _BOOKKEEPING.fullmatch(name) or _scale_of(name, unloaded) is not None
        if is_code and not is_read:
            return f"{name} is quantised and is in a part that transformers does not load"
    return None


def _method(model: PreTrainedModel) -> str:
    method = model.hf_quantizer.quantization_config.quant_method
    return getattr(method, "value", method)


def plain_tensors(
    stored: dict[str, Tensor], block_size: tuple[int, ...], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Tensors that transformers did not load, with FP8 ones multiplied by their scales."""
    for name, tensor in stored.items():
        if (scale := _scale_of(name, stored)) is not None:
            scale = scale.float().reshape(scale.shape + (1,) * (tensor.ndim - scale.ndim))
            for axis in (-2, -1):
                size = block_size[axis] if block_size else -(-tensor.shape[axis] // scale.shape[axis])
                scale = scale.repeat_interleave(size, axis).narrow(axis, 0, tensor.shape[axis])
            yield name, (tensor.float() * scale).to(dtype)
        elif not _BOOKKEEPING.fullmatch(name):
            yield name, tensor


def _scale_of(name: str, stored: dict[str, Tensor]) -> Tensor | None:
    if stored[name].dtype != torch.float8_e4m3fn:
        return None
    scales = (stored[name + suffix] for suffix in _SCALES if name + suffix in stored)
    return next((scale for scale in scales if scale.is_floating_point()), None)
