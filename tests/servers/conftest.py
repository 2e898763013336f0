import pytest

from tests.servers.helpers import save_wide_model


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return save_wide_model(tmp_path_factory.mktemp("models") / "llama")
