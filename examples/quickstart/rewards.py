"""The quick start's two rewards, each from 0 to 1."""

import json

from rlft.rewards import orms


def bare_json(completions, **kwargs):
    """1 for a JSON object with nothing around it, and a little for a reply that begins like one."""
    return [1.0 if _parse(text) else 0.25 * text.lstrip().startswith("{") for text in completions]


def right_fields(completions, name, city, **kwargs):
    """Half a point for each right field. `name` and `city` are columns of the dataset."""
    return [
        (f'"name":"{one}"' in text.replace(" ", "")) / 2 + (f'"city":"{place}"' in text.replace(" ", "")) / 2
        for text, one, place in zip(completions, name, city, strict=True)
    ]


def _parse(text):
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


orms["bare_json"] = bare_json
orms["right_fields"] = right_fields
