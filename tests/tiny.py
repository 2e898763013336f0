"""Tiny random models and a byte-level tokenizer, built from configs."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def make_model(family="llama", dtype=torch.float32, seed=0, **config):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**SHAPE, **FAMILIES.get(family, {}), **config})
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_model(folder, family="llama", **config):
    make_model(family, **config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
