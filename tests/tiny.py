"""Tiny random models and a byte-level tokenizer, built from configs."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<s>", "</s>", "<end>"]
PAD, BOS, EOS, END = range(4)
VOCAB = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=1024,
    initializer_range=0.1,
    pad_token_id=PAD,
    bos_token_id=BOS,
    eos_token_id=EOS,
)
SLIDING = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
HYBRID = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
GEMMA4 = dict(SLIDING, global_head_dim=32, vocab_size_per_layer_input=VOCAB, final_logit_softcapping=3.0)
# Each family with the features that make it differ, and windows short enough to matter.
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=8),
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": {},
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "gemma2": dict(SLIDING, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, query_pre_attn_scalar=16),
    "gemma3_text": dict(SLIDING, query_pre_attn_scalar=16),
    "granite": dict(logits_scaling=0.5, residual_multiplier=0.7, embedding_multiplier=2.0, attention_multiplier=0.2),
    "phi": {},
    "phi3": {},
    "lfm2": dict(layer_types=["conv", "full_attention"]),
}
# More families that write their layer, and other forms of them: each name's model type and config.
VARIANTS = {
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(HYBRID, **EXPERTS, num_experts=4, shared_expert_intermediate_size=48)),
    "gpt_oss": ("gpt_oss", dict(SLIDING, num_local_experts=4, num_experts_per_tok=2)),
    "glm4_moe": ("glm4_moe", dict(EXPERTS, n_routed_experts=4, use_qk_norm=True, attention_bias=True)),
    "gemma4": (
        "gemma4_text",
        dict(GEMMA4, layer_types=2 * SLIDING["layer_types"], num_hidden_layers=4, num_kv_shared_layers=2)
        | dict(hidden_size_per_layer_input=16, use_double_wide_mlp=True),
    ),
    "gemma4_moe": (
        "gemma4_text",
        dict(GEMMA4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        dict(SLIDING, global_head_dim=32, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(final_logit_softcapping=3.0),
    ),
}
_TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
_QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=64, patch_size=2)
# Multimodal models by model type: the text model that each holds, and its vision config.
WRAPPERS = {
    "qwen3_5": ("qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_TOWER),
    "gemma3": ("gemma3_text", dict(_TOWER, image_size=32, patch_size=2)),
    "gemma4": ("gemma4", dict(_TOWER, num_key_value_heads=1, head_dim=16, position_embedding_size=16)),
    "gemma4_unified": ("gemma4_unified", dict(patch_size=2, mm_embed_dim=16, mm_posemb_size=16, output_proj_dims=16)),
}


def make_tokenizer(chat_template=TEMPLATE):
    vocab = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    inner = Tokenizer(models.BPE(vocab, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=chat_template,
    )


def make_config(family, **config):
    model_type, own = VARIANTS.get(family, (family, FAMILIES.get(family, {})))
    return AutoConfig.for_model(model_type, **copy.deepcopy({**SHAPE, **own, **config}))


def make_model(family="llama", dtype=torch.float32, seed=0, **config):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(make_config(family, **config), dtype=dtype).eval()


def make_wrapped(model_type, dtype=torch.float32, seed=0, **config):
    torch.manual_seed(seed)
    family, tower = WRAPPERS[model_type]
    config = AutoConfig.for_model(model_type, text_config=make_config(family, **config).to_dict(), vision_config=tower)
    return AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def save_model(folder, family="llama", **config):
    make_model(family, **config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
