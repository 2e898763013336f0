"""What `make lint` cannot check about the source's names."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_bytes()) for folder in ("rlft", "cli") for path in (ROOT / folder).rglob("*.py")]
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert names["Episode"] == 1
    assert [name for name, count in names.items() if count > 1] == []
