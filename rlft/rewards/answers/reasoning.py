"""How the model families mark their reasoning, which is never graded."""

import re

# Most use a tag, often with a name of their own in it: <think>, <seed:think>, <ifm|think_fast>.
_TAG = r"</?(?:\w{1,9}[:|])?(?:think(?:ing)?|thought|reason(?:ing)?|scratchpad|tool_calls?)(?:[_:]\w{1,16})?>"
_CLOSINGS = {
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi-VL
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",  # Kimi K3
    "<|channel|>analysis": "<|channel|>final",  # gpt-oss
    "<|channel|>commentary": "<|channel|>final",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|plamo:begin_think:plamo|>": "<|plamo:end_think:plamo|>",
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
    "Here is my thought process:": "Here is my response:",  # Granite 3
}
_TAGS = re.compile(_TAG)  # many times quicker to search for than all the markers
_MARKERS = re.compile("|".join([_TAG, *map(re.escape, [*_CLOSINGS, *_CLOSINGS.values()])]))
_CONTROL = re.compile(
    r"<\|start\|>assistant|to=user(?=<\|)|<\|(?:open|close)\|>\w{1,16}|<[|｜][\w▁]{1,40}[|｜]>|</?response>"
)


def closing_of(marker: str) -> str | None:
    """What ends the block that `marker` begins. None if it begins none."""
    if marker in _CLOSINGS:
        return _CLOSINGS[marker]
    return f"</{marker[1:]}" if marker[1] != "/" and _TAGS.fullmatch(marker) else None


def left_open(prompt: str) -> str:
    """The marker, with any white space after it, by which the end of a prompt begins the reply's reasoning."""
    markers = [marker for marker in _MARKERS.finditer(prompt) if closing_of(marker.group())]
    is_open = markers and prompt[markers[-1].end() :].strip() in ("", "<|message|>")
    return prompt[markers[-1].start() :] if is_open else ""


def ending_of(opening: str) -> str:
    """What a reply must write to end the reasoning that `left_open` found."""
    marker = _MARKERS.match(opening)
    return (closing_of(marker.group()) or "") if marker else ""


def after_reasoning(text: str) -> str:
    """What follows the last block of reasoning or tool call. Nothing does if that block is unfinished."""
    has_tokens = "|" in text or "｜" in text
    has_others = has_tokens or "◁" in text or ("K" in text and "THINK]" in text) or "Here is my" in text[:20]
    start, awaited = 0, None
    for match in (_MARKERS if has_others else _TAGS).finditer(text):
        marker = match.group()
        if marker == awaited:
            start, awaited = match.end(), None
        elif awaited is None and not (awaited := closing_of(marker)):  # its block was opened by the prompt
            start = match.end()
    if awaited:
        return ""
    return _CONTROL.sub("\n", text[start:]) if has_tokens or "</response>" in text[-20:] else text[start:]
