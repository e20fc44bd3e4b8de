import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from klts.backend.config import BackendConfig
from klts.layers.attention import attend, mask_to_bias
from klts.layers.kv_cache import KVCache

CPU = dataclasses.replace(BackendConfig.for_platform("cpu"), float32_precision=BackendConfig.detect().float32_precision)


@pytest.mark.parametrize(("samples", "size"), [(1, 32), (1, 512), (3, 512)])
def test_a_step_attends_as_scipy_does_whatever_its_size(samples, size):
    rng = np.random.default_rng(0)
    shapes = [(2, 4, samples, 16), (2, 4, 16, size), (2, 4, size, 16), (size,)]
    queries, keys, values, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    part = KVCache(keys, values)
    actual = attend(queries[:, :, :, None, None], [(part, bias.reshape(1, 1, 1, 1, 1, size))], None, True, CPU)
    np.testing.assert_allclose(actual[:, :, :, 0, 0], softmax(queries @ keys + bias, -1) @ values, atol=1e-5)


@pytest.mark.parametrize("visible_keys", [slice(0, 2048), slice(0, 700), slice(1100, 1300), slice(0, 0)])
def test_many_keys_give_the_softmax_over_those_that_are_seen(visible_keys):
    rng = np.random.default_rng(0)
    shapes = [(1, 2, 5, 8), (1, 2, 8, 2048), (1, 2, 2048, 8)]
    queries, keys, values = (rng.standard_normal(shape, np.float32) for shape in shapes)
    visible = np.zeros((1, 1, 5, 2048), bool)
    visible[..., 1:, visible_keys] = True  # the first query sees nothing

    def attend_visible(queries):
        return attend(queries[:, :, None, None], [(KVCache(keys, values), mask_to_bias(visible))], None, False, CPU)[
            :, :, 0, 0
        ]

    actual, gradients = attend_visible(queries), jax.grad(lambda queries: attend_visible(queries).sum())(queries)
    assert np.isfinite(actual).all() and np.isfinite(gradients).all()
    if visible.any():
        weights, sums = softmax(queries @ keys[..., visible_keys], -1), values[:, :, None, visible_keys].sum(-1)
        expected = (weights * (sums - (weights * sums).sum(-1, keepdims=True))) @ keys[..., visible_keys].mT
        np.testing.assert_allclose(actual[:, :, 1:], (weights @ values[:, :, visible_keys])[:, :, 1:], atol=1e-5)
        np.testing.assert_allclose(gradients[:, :, 1:], expected[:, :, 1:], atol=1e-4)


@pytest.mark.parametrize(("key_heads", "bias_heads", "sizes"), [(4, 4, [64]), (2, 1, [64, 96])])
def test_cudnn_attention_attends_as_scipy_does(key_heads, bias_heads, sizes, monkeypatch):
    rng = np.random.default_rng(0)

    def sample_bfloat16(*shape):
        return rng.standard_normal(shape).astype(jnp.bfloat16)

    queries = sample_bfloat16(2, key_heads, 1, 4 // key_heads, 64, 32).astype(np.float32)
    parts = [
        KVCache(sample_bfloat16(2, key_heads, 32, size), sample_bfloat16(2, key_heads, size, 32)) for size in sizes
    ]
    biases = [3 * sample_bfloat16(2, bias_heads, 1, 1, 64, size).astype(np.float32) for size in sizes]
    biases[0][1, ..., 40:] = -1e30
    if not BackendConfig.detect().use_cudnn_attention:  # without cuDNN, all but its kernel can be tested
        plain = jax.nn.dot_product_attention
        monkeypatch.setattr("jax.nn.dot_product_attention", lambda *a, implementation, **k: plain(*a, **k))

    actual = attend(
        queries, list(zip(parts, biases, strict=True)), None, False, BackendConfig(use_cudnn_attention=True)
    )
    keys = np.concatenate([part.keys for part in parts], -1).astype(float)[:, :, None, None]
    values = np.concatenate([part.values for part in parts], -2).astype(float)[:, :, None, None]
    expected = softmax(queries @ keys + np.concatenate(biases, -1), -1) @ values
    assert actual.dtype == jnp.bfloat16
    assert np.linalg.norm(actual.astype(float) - expected) < 0.01 * np.linalg.norm(expected)
