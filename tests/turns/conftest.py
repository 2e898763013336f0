import pytest

from tests.turns.helpers import save_chat_model


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("qwen"))
