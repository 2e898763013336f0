"""A tiny model that knows how to call the example's calculator, but mostly guesses instead."""

import random

import torch
from transformers import get_linear_schedule_with_warmup

from tests.tiny import PAD, make_model, make_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name[:4] }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.arguments.values() | join }}]{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PROMPT_TOKENS = 26
CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "{content}"}}}
RESPONSE_TEMPLATE = {
    "start_anchor": "a:",
    "fields": {
        "tool_calls": {"open": "[", "close": "]", "repeats": True, "content": "text", "transform": CALL},
        "content": {"close": "</s>", "content": "text"},
    },
}


def save_apprentice(folder, steps=400, calling_share=0.3):
    tokenizer, rng = make_tokenizer(TEMPLATE), random.Random(1)
    tokenizer.response_template = RESPONSE_TEMPLATE
    model = make_model(head_dim=32, intermediate_size=64)  # vLLM takes heads of 32 and more
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = get_linear_schedule_with_warmup(optimizer, 30, steps)
    for _ in range(steps):
        lessons = [_lesson(rng, calls=rng.random() < calling_share) for _ in range(16)]
        ids = tokenizer(lessons, padding=True, return_tensors="pt").input_ids
        labels = ids.masked_fill(ids == PAD, -100)
        labels[:, :PROMPT_TOKENS] = -100
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _lesson(rng, calls):
    """The result is random, so the lessons show the form of a call and teach no arithmetic."""
    product, result = f"{rng.randint(400, 999)}*{rng.randint(400, 999)}", rng.randint(100_000, 999_999)
    return f"calc;u:What is {product}?</s>a:" + f"[{product}]</s>t:{result}</s>a:" * calls + f"{result}</s>"
