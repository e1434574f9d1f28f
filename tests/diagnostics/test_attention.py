import pytest

from dotsjax.diagnostics.attention import compute_attention_errors
from dotsjax.model.layers import FLOAT32_HIGHEST


@pytest.mark.parametrize("kernel", ["plain", "splash", "cudnn"])
def test_each_kernel_equals_dense_attention_with_its_gradients(kernel):
    """Splash runs in Pallas's interpreter. For cuDNN this checks the windows around it, with XLA in its place."""
    errors = dict(compute_attention_errors(kernel, FLOAT32_HIGHEST, emulated=True))
    assert errors.keys() == {"LM", "DiT"}
    assert all(error < 1e-5 for error in errors.values()), errors
