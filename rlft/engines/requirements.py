"""Tell a user how to install an engine that is missing or of the wrong version, without importing it."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from rlft.errors import UserError

ENGINES = {
    "vllm": (">=0.26", "Run: pip install 'vllm>=0.26'"),
    "lmdeploy": (
        "==0.18.*",
        "It needs an environment of its own. In rlft's checkout run `make lmdeploy`, then use .venv-lmdeploy/bin/rlft.",
    ),
}


def require(engine: str) -> None:
    versions, mend = ENGINES[engine]
    try:
        installed = metadata.version(engine)
    except metadata.PackageNotFoundError:
        raise UserError(f"{engine} is not installed. {mend}") from None
    if not SpecifierSet(versions).contains(installed, prereleases=True):
        raise UserError(f"{engine} {installed} is installed, but rlft needs {engine}{versions}. {mend}")
