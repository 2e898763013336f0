import pytest

from tests.tiny import save_model
from tests.trainer.oracle import both_gradients
from tests.trainer.runs import relative_error, save_adapter


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_steps_have_trls_gradient(tmp_path, family, tuner):
    """The second step also covers AdamW, clipping, and a reference that now differs from the policy."""
    model = save_model(tmp_path / "model", family)
    ours = dict(max_steps=2, per_device_train_batch_size=4, gradient_accumulation_steps=2, tuner_type=tuner)
    if tuner == "lora":
        ours["adapters"] = [save_adapter(model, tmp_path / "adapter")]
    actual, expected = both_gradients(model, tmp_path, ours)
    assert len(actual) == 2
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < 1e-4


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo"])
def test_reused_rollouts_have_trls_gradient(model_dir, tmp_path, loss_type):
    actual, expected = both_gradients(model_dir, tmp_path, dict(loss_type=loss_type, num_iterations=3, max_steps=4))
    assert len(actual) == 4
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < 1e-4
