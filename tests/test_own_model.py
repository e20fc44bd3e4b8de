"""`sample_next_token` and `generate_tokens`. tests/test_docs.py runs the manual's two Flax models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import klts

KEY = jax.random.key(0)


def test_one_step_by_hand_under_jit():
    logits, others = (jnp.log(jnp.tile(jnp.array(p), (4000, 1))) for p in ([0.8, 0.2], [0.2, 0.8]))
    result = jax.jit(lambda sigma: klts.sample_next_token(logits, others, KEY, sigma=sigma, top_p=1))(0.6 * np.log(4))
    np.testing.assert_allclose([result.kl[0], result.temperature[0]], [0.6 * np.log(4), 0.5], atol=1e-6)
    assert result.token.mean() == pytest.approx(1 / 17, abs=0.012)  # 0.2 ** 2 against 0.8 ** 2
    np.testing.assert_array_equal(result.rank, result.token)


def test_one_row_with_a_legacy_key():
    result = klts.sample_next_token(jnp.array([0.0, 9, 1]), jnp.zeros(3), jax.random.PRNGKey(1), temperature=0)
    assert (result.token.shape, result.token) == ((), 1)


def predict_position(params, tokens, positions, cache):
    return 50 * jax.nn.one_hot(positions + tokens + cache, 40), cache


@pytest.mark.parametrize(
    ("start_id", "expected"),
    [(None, [2 + 3 + 3, 3 + 8 + 3, 4 + 14 + 3]), (5, [0 + 5 + 6, 1 + 11 + 6, 2 + 18 + 6])],
)
def test_tokens_and_positions_by_hand(start_id, expected):
    arguments = (lambda _, tokens: tokens.sum()), predict_position, None, [1, 2, 3], [3], KEY
    samples = klts.generate_tokens(*arguments, eos_id=21, decoder_start_id=start_id, max_new_tokens=3, num_samples=2)
    assert [sample.token_ids for sample in samples] == [expected] * 2
    assert samples[0].finish_reason == ("eos" if start_id is None else "length")


def test_a_model_that_would_read_the_padding_is_refused():
    def step(params, tokens, positions, memory):
        return memory.mean() * jnp.arange(4.0), memory

    with pytest.raises(klts.KltsError, match="keep a mask in the cache"):
        klts.generate_tokens(
            lambda _, tokens: 1.0 * tokens, step, None, [1, 2, 3], [3], KEY, eos_id=0, decoder_start_id=0
        )


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [([[1, 2]], {}, "one list of token ids"), ([], {}, "not empty"), ([1], {"topp": 1}, "did you mean top_p")],
)
def test_bad_arguments_are_named(prompt, keywords, message):
    with pytest.raises(klts.KltsError, match=message):
        klts.generate_tokens(None, None, None, prompt, [1], KEY, eos_id=0, **keywords)
