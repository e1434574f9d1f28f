import numpy as np
import pytest

from dotsjax.training.config import OptimizerSettings
from dotsjax.training.optimizer import make_optimizer


def test_muon_evens_out_each_layers_matrix_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    # Two layers of very different sizes, each with directions of very different strengths.
    stacked = rng.standard_normal((2, 4, 6, 16)) * np.geomspace(1, 0.02, 16) * np.reshape([1, 0.01], (2, 1, 1, 1))
    gradients = {
        "core.lm.transformer.layers.qkv.weight": stacked.astype("f"),
        "core.lm.embedding": np.float32([[3, -1e-3]]),
    }
    optimizer = make_optimizer(OptimizerSettings(kind="muon", weight_decay=0), gradients)
    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
    matrices = np.asarray(updates["core.lm.transformer.layers.qkv.weight"])
    strengths = np.linalg.svd(matrices.reshape(2, 24, 16), compute_uv=False)
    assert strengths.max() / strengths.min() < 2
    assert matrices.std() == pytest.approx(0.2, rel=0.02)
    assert (matrices * stacked).sum(axis=(1, 2, 3)).min() > 0
    np.testing.assert_allclose(updates["core.lm.embedding"], [[1, -1]], atol=1e-3)
