import json

import pytest

from rlft.arguments.data import DataArguments
from rlft.data import load_prompts
from tests.tiny import make_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as they are, or rows as JSONL."""

    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def load(tokenizer):
    def load(*dataset, limit=1000, tokenizer=tokenizer, **options):
        return load_prompts(DataArguments(dataset=dataset, **options), tokenizer, limit)

    return load
