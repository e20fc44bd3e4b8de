"""The loop on scripted logits, so that every result can be worked out by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from klts import KltsError
from klts.backend.config import BackendConfig
from klts.decoding import guides
from klts.decoding.loop import EMPTY_TOKEN_ID, create_loop_state, decode
from klts.decoding.random_keys import sample_with_row_keys
from klts.decoding.settings import make_settings

INF = np.inf


@functools.partial(jax.jit, static_argnames="guide")
def _run(logits, sequences, settings, end_ids, guide):
    rows = len(sequences)
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), rows))
    state = create_loop_state(sequences, jnp.zeros((len(logits), rows), jnp.int32), None, keys)

    def step(stream):
        return jnp.broadcast_to(stream.context, (rows, logits.shape[-1])), None

    return decode(
        state,
        step,
        logits,
        settings=settings,
        guide=guide,
        sample_tokens=sample_with_row_keys,
        backend=BackendConfig.detect(),
        end_ids=end_ids,
    )


def run(*streams, rows=1, steps=1, guide="kl", ends=(), forced=None, dtype=jnp.float32, **settings):
    sequences = jnp.full((rows, steps), EMPTY_TOKEN_ID) if forced is None else jnp.array(forced)
    logits, end_ids = jnp.array(np.array(streams), dtype), jnp.array(ends, jnp.int32)
    state = _run(logits, sequences, make_settings(len(sequences), **settings), end_ids, guides.find_guide(guide))
    return jax.tree.map(np.asarray, state)


def compute_exact_kl(p, q):
    log_p, log_q = (special.log_softmax(np.asarray(x, np.float64)) for x in (p, q))
    return (np.exp(log_p) * (log_p - log_q)).sum()


def test_the_formula_by_hand():
    state = run(np.log([0.5, 0.5]), np.log([0.9, 0.1]), sigma=0.25, temperature=0.8)
    kl = 0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)
    assert state.stats.kl.item() == pytest.approx(kl, abs=1e-6)
    assert state.stats.temperature.item() == pytest.approx(0.8 * 0.5 ** (kl / 0.25), abs=1e-6)
    assert state.stats.log_prob.item() == pytest.approx(np.log(0.5))


def test_a_large_kl_is_not_clipped():
    assert run([0, -99], [-30, 0], sigma=1).stats.kl.item() == pytest.approx(30, abs=1e-4)


def test_bfloat16_logits_are_upcast_first():
    rng = np.random.default_rng(0)
    p = rng.normal(size=2000) * 3
    p, q = (np.asarray(jnp.array(x, jnp.bfloat16), np.float64) for x in (p, p + 0.055 * rng.normal(size=2000)))
    assert 0.0005 < compute_exact_kl(p, q) < 0.005
    assert run(p, q, sigma=1, dtype=jnp.bfloat16).stats.kl.item() == pytest.approx(compute_exact_kl(p, q), abs=1e-5)


def test_tokens_impossible_in_both_streams_add_nothing():
    assert run([1, 0, -INF], [0, 1, -INF], sigma=1).stats.kl.item() == pytest.approx(compute_exact_kl([1, 0], [0, 1]))


@pytest.mark.parametrize("unlikely", [0.9, -200])
def test_a_token_impossible_only_without_the_source_makes_the_step_greedy(unlikely):
    state = run([0, 1, unlikely], [0, 1, -INF], sigma=1, rows=64)
    assert (state.stats.kl == INF).all() and (state.stats.temperature == 0).all()
    assert (state.sequences == 1).all()


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.9}])
def test_very_low_logits_with_a_tiny_sigma_give_the_argmax(filters):
    state = run([-1502, -1500, -1501], [-1500, -1503, -1501], sigma=1e-4, rows=64, **filters)
    assert (state.sequences == 1).all() and not state.failed.any()


@pytest.mark.parametrize("stream", [0, 1])
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_fails_its_own_row_only(stream, temperature):
    clean = np.random.default_rng(0).normal(size=(2, 3, 5))
    broken = clean.copy()
    broken[stream, 1, 2] = np.nan
    good, bad = (run(*logits, rows=3, steps=4, sigma=1, temperature=temperature) for logits in (clean, broken))
    assert bad.failed.tolist() == [False, True, False]
    assert (bad.sequences[1] == EMPTY_TOKEN_ID).all()
    np.testing.assert_array_equal(bad.sequences[[0, 2]], good.sequences[[0, 2]])


def test_an_infinite_sigma_does_not_read_the_second_stream():
    guided, plain = (
        run([1, 2, 3], [np.nan] * 3, rows=64, sigma=INF),
        run([1, 2, 3], rows=64, guide="baseline"),
    )
    np.testing.assert_array_equal(guided.sequences, plain.sequences)


@pytest.mark.parametrize(
    ("name", "value"),
    [("sigma", 0), ("sigma", -1), ("sigma", np.nan), ("temperature", -0.1), ("temperature", INF), ("top_p", 1.1),
     ("top_k", 1.5), ("top_k", -1), ("min_p", 2), ("sigma", [1, 0]), ("sigma", "hot")],
)  # fmt: skip
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(KltsError, match=f"^{name} must be"):
        make_settings(2, **{name: value})


def test_rows_with_their_own_temperatures_sample_independently():
    state = run(np.zeros(50), rows=4, steps=8, guide="baseline", temperature=np.array([1, 1, 1, 0]))
    assert len({tuple(row) for row in state.sequences[:3]}) == 3
    assert (state.sequences[3] == 0).all()


def test_temperature_comes_before_top_p():
    assert (run([3, 2, 1], rows=64, steps=8, guide="baseline", temperature=0.5, top_p=0.8).sequences == 0).all()


def test_top_p_zero_is_greedy_even_in_a_tie():
    assert (run([1, 2, 2], rows=64, guide="baseline", top_p=0).sequences == 1).all()


def test_the_papers_top_k_with_top_p_one():
    state = run(-0.01 * np.arange(300), rows=64, steps=32, guide="baseline", top_k=40, top_p=1.0)
    assert set(state.sequences.flat) == set(range(40))
    np.testing.assert_array_equal(state.stats.rank, state.sequences)


def test_identical_streams_keep_the_base_temperature():
    state = run([0.3, 1.7, -2], [0.3, 1.7, -2], sigma=1e-4, temperature=0.7)
    assert (state.stats.kl.item(), state.stats.temperature.item()) == (0, np.float32(0.7))


def test_samples_follow_the_exact_filtered_distribution():
    p, q = np.random.default_rng(3).normal(size=(2, 300)) * 1.5  # three blocks of the draw
    temperature = 1.2 * 0.5 ** (compute_exact_kl(p, q) / 2)

    def compute_nucleus(probabilities):
        order = np.argsort(-probabilities)[:100]
        fraction = probabilities[order] / probabilities[order].sum()
        return np.isin(np.arange(300), order[np.cumsum(fraction) - fraction < 0.9])

    cooled = special.softmax(p / temperature)
    tokens = run(p, q, rows=500, steps=40, sigma=2, temperature=1.2, top_k=100, top_p=0.9).sequences
    counts = np.bincount(tokens.flat, minlength=300)

    def compute_p_value(kept):
        return stats.chisquare(counts[kept], cooled[kept] / cooled[kept].sum() * counts[kept].sum()).pvalue

    assert counts[~compute_nucleus(cooled)].sum() == 0
    assert compute_p_value(compute_nucleus(cooled)) > 0.01
    assert compute_p_value(compute_nucleus(special.softmax(p))) < 1e-9  # what top-p before temperature would give


def test_end_tokens_forced_tokens_and_the_least_length():
    logits = {"guide": "baseline", "temperature": 0, "ends": (2, 3)}
    forced = [[EMPTY_TOKEN_ID] * 4, [3, 0, EMPTY_TOKEN_ID, EMPTY_TOKEN_ID]]
    assert run([0, 1, 2, 3], forced=forced, **logits).sequences.tolist() == [[3, -1, -1, -1], [3, 0, 3, -1]]
    held = run([0, 1, 2, 3], steps=4, min_new_tokens=2, **logits)
    assert held.sequences.tolist() == [[1, 1, 3, -1]]
    assert held.stats.rank.tolist() == [[2, 2, 0, 0]]


def test_the_model_is_traced_once_for_both_streams_which_get_the_same_token():
    shapes = []

    def step(stream):
        shapes.append(stream.tokens.shape)
        return jax.nn.one_hot((stream.tokens + stream.context) % 7, 7) * 50, stream.cache + stream.tokens

    state = create_loop_state(
        jnp.full((1, 3), EMPTY_TOKEN_ID),
        jnp.array([[0], [4]]),
        jnp.zeros((2, 1), jnp.int32),
        jnp.zeros((1, 2), jnp.uint32),
    )
    arguments = {
        "settings": make_settings(1, sigma=1),
        "guide": guides.KlGuide(),
        "sample_tokens": sample_with_row_keys,
    }
    arguments["backend"] = BackendConfig.detect()
    state = decode(state, step, jnp.array([1, 2]), end_ids=jnp.array([6]), **arguments)
    assert shapes == [(1,)]
    assert state.sequences.tolist() == [[1, 2, 3]]
    assert state.cache.tolist() == [[0 + 1 + 2], [4 + 1 + 2]]
