"""Read a recipe: a YAML or JSON mapping of options, with an optional mapping `ENV` of variables."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from rlft.checkpoints.recovery import as_recorded
from rlft.checkpoints.saved import ARGS
from rlft.errors import UserError

MAX_BYTES = 1 << 20
MAX_KEYS = 1000
TAG = "tag:yaml.org,2002:"


class RecipeLoader(yaml.SafeLoader):
    """Leaves an option's value as written, for its declared type to read. YAML would make `no` false and `007` 7."""

    def options(self) -> Any:
        root = self.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            return None
        names = [name for name, _ in root.value if isinstance(name, yaml.ScalarNode)]
        _unique([(name.value, None) for name in names])
        self.flatten_mapping(root)
        for name, value in root.value:
            _keep_text(name)
            if isinstance(value, yaml.MappingNode):
                for key, item in value.value:
                    _keep_text(key)
                    if name.value in ("ENV", "env"):
                        _keep_text(item)
            else:
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    _keep_text(item)
        return self.construct_document(root)


# Inside a mapping no type is declared. YAML 1.1 would read `1e-6` there as text, and a date as no JSON value.
RecipeLoader.add_implicit_resolver(TAG + "float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), list("-+.0123456789"))
RecipeLoader.add_constructor(TAG + "timestamp", lambda _, node: node.value)


def _keep_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.removeprefix(TAG) in ("bool", "int", "float", "value"):
        node.tag = TAG + "str"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise ValueError(f"{repeated[0]} is set more than once. Keep one.")
    return dict(pairs)


def read_recipe(path: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The recipe's options and its variables."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB. Data goes after --dataset.")
        if path.lower().endswith(".json"):
            options = json.loads(content, object_pairs_hook=_unique)
        else:
            options = RecipeLoader(content).options()
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        raise UserError(f"The recipe {where} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"The recipe {path} has a bad character at {error.position}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the recipe {path}: {error}") from None
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise UserError(f"The recipe {path} must be a mapping of options, with lines such as `model: NAME`.")
    if len(options) > MAX_KEYS:
        raise UserError(f"The recipe {path} has over {MAX_KEYS} keys. Data goes after --dataset.")
    if options.pop("versions", None) or Path(path).name == ARGS:  # a run's args.json is a recipe too
        options = as_recorded(options, path)
    return options, _variables(path, options.pop("env", None)) | _variables(path, options.pop("ENV", None))


def _variables(path: str, mapping: Any) -> dict[str, str]:
    mapping = mapping or {}
    if not isinstance(mapping, dict) or not all(
        re.fullmatch(r"\w+", str(name)) and isinstance(value, str | int | float) for name, value in mapping.items()
    ):
        raise UserError(f"ENV in the recipe {path} must map each variable to one value, such as `NPROC_PER_NODE: 2`.")
    return {str(name): str(value) for name, value in mapping.items()}


def load_recipe(path: str) -> dict[str, Any]:
    """The recipe's options. Its variables are set, unless the environment has them already."""
    options, variables = read_recipe(path)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    return options
