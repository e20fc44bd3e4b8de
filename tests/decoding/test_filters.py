import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from klts.backend.config import BackendConfig
from klts.decoding.filters import apply_filters
from klts.decoding.settings import make_settings


@functools.partial(jax.jit, static_argnums=0)
def filter_on_platform(platform, *arguments):
    return apply_filters(*arguments, BackendConfig.for_platform(platform))


def get_kept(logits, temperature=1.0, backend="cpu", **settings):
    settings = make_settings(1, temperature=temperature, **settings)
    return (
        np.asarray(filter_on_platform(backend, np.array([logits], np.float32), settings.temperature, settings))[0] > 0
    )


def get_kept_by_sorting(weights, top_k, top_p, min_p):
    ordered = np.sort(weights)[::-1]
    ordered = ordered[ordered >= ordered[min(top_k or len(ordered), len(ordered)) - 1]]
    last = ordered[np.cumsum(ordered) - ordered < top_p * ordered.sum()][-1]
    return weights >= max(last, min_p)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@given(
    seed=st.integers(0, 10**6),
    scale=st.sampled_from([0.01, 1, 4]),
    has_ties=st.booleans(),
    temperature=st.floats(0.5, 2),
    top_k=st.sampled_from([0, 1, 7, 499, 500, 10_000]),
    top_p=st.floats(0.01, 1),
    min_p=st.sampled_from([0, 0.051]),
)
@example(seed=1018, scale=0.01, has_ties=False, temperature=0.5, top_k=0, top_p=0.5, min_p=0)
def test_the_search_keeps_what_sorting_keeps(backend, seed, scale, has_ties, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(size=500)
    logits = ((logits.round(1) if has_ties else logits) * scale).astype(np.float32)
    weights = np.exp((logits.astype(float) - logits.max()) / temperature)
    actual = get_kept(logits, temperature, backend, top_k=top_k, top_p=top_p, min_p=min_p)
    # A token exactly at the edge may fall either way in float32.
    least, most = (get_kept_by_sorting(weights, top_k, top_p + slack, min_p) for slack in (-1e-5, 1e-5))
    most |= weights >= weights[most].min() * (1 - 2e-7)  # weights that round to one float32 are a tie
    assert (actual >= least).all() and (actual <= most).all()


def test_top_p_is_a_fraction_of_what_top_k_leaves():
    logits = np.log([0.4, 0.3, 0.2, 0.1])
    assert get_kept(logits, top_p=0.55).sum() == 2
    assert get_kept(logits, top_k=2, top_p=0.55).sum() == 1


def test_min_p_is_relative_to_the_best_token_after_temperature():
    logits = np.log([0.6, 0.3, 0.1])
    assert get_kept(logits, min_p=0.3).tolist() == [True, True, False]
    assert get_kept(logits, 0.5, min_p=0.3).tolist() == [True, False, False]
