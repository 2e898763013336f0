import pytest

from tests.tiny import VOCAB, save_model


@pytest.fixture(scope="session")
def teacher_dir(tmp_path_factory):
    """Unlike the student in family, width and head, and with padding rows in its vocabulary."""
    return save_model(tmp_path_factory.mktemp("teacher"), "gemma2", seed=1, hidden_size=48, vocab_size=VOCAB + 28)
