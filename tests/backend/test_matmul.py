import jax
import numpy as np
import pytest

from klts.backend.config import BackendConfig
from klts.backend.matmul import batched_matmul, linear

CPU = BackendConfig.for_platform("cpu")


@pytest.mark.parametrize("row_count", [1, 3, 12, 16, 24, 129])
def test_linear_equals_numpy_for_any_row_count(row_count):
    rng = np.random.default_rng(0)
    rows, kernel = (rng.standard_normal(shape, np.float32) for shape in [(row_count, 9), (37, 9)])
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(linear(rows, kernel, CPU), rows @ kernel.T, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_linear_can_be_mapped(axes):
    rng = np.random.default_rng(0)
    rows, kernel = (rng.standard_normal((2, size, 9), np.float32) for size in (3, 37))
    rows, kernel = (x if axis == 0 else x[0] for x, axis in zip((rows, kernel), axes, strict=True))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            jax.vmap(lambda x, w: linear(x, w, CPU), axes)(rows, kernel), rows @ kernel.mT, atol=1e-5
        )


@pytest.mark.parametrize(("platform", "expected"), [("cpu", False), ("gpu", True), ("tpu", True)])
def test_only_accelerators_are_told_not_to_round_float32(platform, expected):
    program = jax.make_jaxpr(lambda x: batched_matmul(x, x, BackendConfig.for_platform(platform)))(
        np.eye(2, dtype=np.float32)
    )
    assert ("HIGHEST" in str(program)) == expected


def test_the_gradient_of_linear_by_hand():
    rows, kernel = np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]])
    row_gradients, kernel_gradients = jax.grad(lambda x, w: linear(x, w, CPU).sum(), (0, 1))(rows, kernel)
    assert row_gradients.tolist() == [[8, 10]] and kernel_gradients.tolist() == [[1, 2], [1, 2]]
