"""Tiny models in the layouts in which real ones are published, each with the plain model that it stands for."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig, LlamaForCausalLM

from tests.tiny import SHAPE, SLIDING, VOCAB, make_tokenizer, save_model

WIDE = dict(head_dim=64, hidden_size=256, initializer_range=0.05)  # vLLM's attention takes heads of 32 and more
DELTA_NET = dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=32, linear_value_head_dim=32)
DELTA_NET["rope_parameters"] = dict(
    rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True
)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
SIGLIP = dict(num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14)
QWEN_VISION = dict(depth=1, num_heads=2, out_hidden_size=256)
NEWLINES = ["\n" * count for count in range(1, 5)]  # Gemma's processor in vLLM looks these up
BLOCK = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored(folder):
    return {name: x for path in Path(folder).glob("model*.safetensors") for name, x in load_file(path).items()}


def rewrite(folder, tensors, **config):
    tensors = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def text(family, **config):
    return lambda folder: save_model(folder, family, **WIDE | config)


def multimodal(family, text_config, vision, processor, marks, mtp=False, **config):
    """`marks` has the config's name for each token that marks an image, and the tokenizer's name and text for it."""
    config |= {name: VOCAB + place for place, name in enumerate(marks)}
    text_config = text_config | dict(vocab_size=VOCAB + len(marks) + len(NEWLINES))

    def save(folder):
        torch.manual_seed(0)
        parts = dict(text_config=SHAPE | WIDE | text_config, vision_config=dict(hidden_size=64, intermediate_size=32))
        parts["vision_config"] |= vision
        AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **parts, **config)).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        named = AutoTokenizer.from_pretrained(folder, extra_special_tokens=dict(marks.values()))
        named.add_tokens(NEWLINES)
        named.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        if family == "gemma3":  # it was published under the names of transformers 4
            rewrite(folder, {k.replace("tower.", "tower.vision_model."): x for k, x in stored(folder).items()})
        if mtp:
            head = {"mtp.fc.weight": torch.randn(256, 512), "mtp.layers.0.mlp.up_proj.weight": torch.randn(128, 256)}
            rewrite(folder, stored(folder) | head | {"mtp.norm.weight": torch.randn(256)})

    return save


def glm_with_mtp(folder):
    """Its MTP head is one more layer than the config counts."""
    shape = dict(n_routed_experts=4, num_hidden_layers=9, hidden_size=64, head_dim=16)  # peft shortens 20 names or more
    text("glm4_moe", **EXPERTS, **shape)(folder)
    rewrite(folder, stored(folder), num_hidden_layers=8, num_nextn_predict_layers=1)


def fp8(tensors, suffix="_scale_inv"):
    """Gives the stored tensors, the plain ones that they stand for, and the config. Scales are for blocks or rows."""
    coded, plain = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight") and "visual" not in name:
            rows, columns = (BLOCK, BLOCK) if suffix == "_scale_inv" else (1, weight.shape[1])
            scale = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / 448
            spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            coded |= {name: (weight / spread).to(torch.float8_e4m3fn), name + suffix: scale}
            plain[name] = coded[name].float() * spread
    return coded, plain, dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK])


def compressed_fp8(tensors):
    coded, plain, _ = fp8(tensors, "_scale")
    kind = dict(num_bits=8, type="float", symmetric=True)
    weights, inputs = dict(kind, strategy="channel"), dict(kind, strategy="token", dynamic=True)
    groups = {"group_0": dict(targets=["Linear"], weights=weights, input_activations=inputs)}
    config = dict(format="float-quantized", quantization_status="compressed", ignore=["lm_head"], config_groups=groups)
    return coded, plain, dict(config, quant_method="compressed-tensors")


def mxfp4(tensors):
    coded, plain = dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = coded.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-7, -5, codes.shape[:-1])
        coded[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        coded[f"{name}_scales"] = (exponents + 127).byte()
        plain[name] = (E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return coded, plain, dict(quant_method="mxfp4", modules_to_not_convert=kept)


QWEN_PROCESSOR = dict(image_processor_type="Qwen2VLImageProcessorFast", processor_class="Qwen3VLProcessor")
QWEN_PROCESSOR |= dict(patch_size=16, merge_size=2, size=dict(shortest_edge=1024, longest_edge=4096))
QWEN_MARKS = {
    "image_token_id": ("image_token", "<|image_pad|>"),
    "video_token_id": ("video_token", "<|video_pad|>"),
    "vision_start_token_id": ("vision_start_token", "<|vision_start|>"),
    "vision_end_token_id": ("vision_end_token", "<|vision_end|>"),
}
GEMMA_PROCESSOR = dict(image_processor_type="Gemma3ImageProcessor", processor_class="Gemma3Processor")
GEMMA_PROCESSOR |= dict(size=dict(height=28, width=28))
GEMMA_MARKS = {
    "boi_token_index": ("boi_token", "<start_of_image>"),
    "eoi_token_index": ("eoi_token", "<end_of_image>"),
    "image_token_index": ("image_token", "<image_soft_token>"),
}
QWEN3_5 = multimodal("qwen3_5", DELTA_NET, QWEN_VISION, QWEN_PROCESSOR, QWEN_MARKS, mtp=True)
QWEN_EXPERTS = DELTA_NET | EXPERTS | dict(num_experts=4, shared_expert_intermediate_size=32)
LLAMA4_VISION = dict(SIGLIP, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32)
# How each is saved, and then quantised.
SHIPPED = {
    "llama": (text("llama"), None),
    "tied": (text("qwen2"), None),
    "moe": (text("qwen3_moe"), None),
    "mixtral": (text("mixtral", num_local_experts=4), None),
    "glm-mtp": (glm_with_mtp, None),
    "qwen3.5": (QWEN3_5, None),
    "qwen3.5-moe": (multimodal("qwen3_5_moe", QWEN_EXPERTS, QWEN_VISION, QWEN_PROCESSOR, QWEN_MARKS, mtp=True), None),
    "gemma3": (multimodal("gemma3", SLIDING, SIGLIP, GEMMA_PROCESSOR, GEMMA_MARKS, mm_tokens_per_image=4), None),
    "llama4": (multimodal("llama4", dict(num_local_experts=2, intermediate_size_mlp=64), LLAMA4_VISION, {}, {}), None),
    "fp8": (text("qwen3"), fp8),
    "moe-fp8": (text("qwen3_moe"), fp8),
    "qwen3.5-fp8": (QWEN3_5, fp8),
    "compressed-fp8": (text("llama"), compressed_fp8),
    "gpt-oss-mxfp4": (text("gpt_oss", **SLIDING, num_local_experts=4, num_experts_per_tok=2), mxfp4),
}
# The CPU build of vLLM that the tests use has no kernels for linear attention.
ATTENTION_ONLY = DELTA_NET | dict(layer_types=["full_attention"] * 2)
FOR_VLLM = {
    "qwen3.5-attention": (
        multimodal("qwen3_5", ATTENTION_ONLY, QWEN_VISION, QWEN_PROCESSOR, QWEN_MARKS, mtp=True),
        None,
    )
}


def ship(root, name):
    """The folder that a user would be given, and that of the same model without quantisation."""
    folder, plain = root / "shipped", root / "plain"
    if name == "bnb":
        text("llama")(plain)
        options = dict(quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu", use_kernels=False)
        LlamaForCausalLM.from_pretrained(plain, **options).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return folder, folder
    save, quantise = (SHIPPED | FOR_VLLM)[name]
    save(folder)
    if not quantise:
        return folder, folder
    save(plain)
    coded, tensors, config = quantise(stored(plain))
    rewrite(plain, tensors)
    rewrite(folder, coded, quantization_config=config)
    return folder, plain
