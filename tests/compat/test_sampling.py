"""The two functions, against figures recorded from real T5X (scripts/record_t5x.py) and worked by hand."""

import contextlib
import functools
import inspect
import json
import math
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from klts import KltsError, kl_guided_sample, temperature_sample

HERE = Path(__file__).parent
SCRIPT = runpy.run_path(str(HERE.parents[1] / "scripts" / "record_t5x.py"))
RECORDED = json.loads((HERE / "t5x_recorded.json").read_text())
EOS = 1
P, Q = np.array([0.1, 1e-30, 0.6, 0.3], np.float32), np.array([0.4, 1e-30, 0.1, 0.5], np.float32)


def assert_as_recorded(sample, name):
    tokens, scores = SCRIPT["run_case"](sample, name)
    np.testing.assert_array_equal(tokens, RECORDED[name]["tokens"])
    np.testing.assert_allclose(scores, RECORDED[name]["scores"], atol=1e-4)


def make_constant_model(logits):
    return lambda state: (
        jnp.broadcast_to(jnp.asarray(logits), (len(state.cur_token), len(logits))),
        state.cache,
    )


def from_context(state, logits):
    return make_constant_model(logits)(state)


def make_empty_inputs(rows=1, length=6):
    return np.zeros((rows, length), np.int32)


@pytest.mark.parametrize("name", SCRIPT["CASES"])
def test_matches_t5x(name):
    assert_as_recorded(temperature_sample, name)


def test_infinite_sigma_matches_t5x_and_needs_no_second_stream():
    assert_as_recorded(functools.partial(kl_guided_sample, sigma=math.inf, topp=0.0), "top_k")


@pytest.mark.parametrize("name", ["prefilled_scanned", "callback_writes_end"])
def test_traced_infinite_sigma_matches_t5x_with_two_streams(name):
    def sample(inputs, cache, step, *args, **options):
        def scale_logits(state, scale):
            logits, cache = step(state)
            return logits * scale, cache

        sigma = jnp.ones(3) * jnp.inf
        return kl_guided_sample(
            inputs, cache, scale_logits, *args, **options, topp=0, sigma=sigma, contexts=(1.0, -2.0)
        )

    assert_as_recorded(sample, name)


def test_the_recording_and_the_signature_are_those_of_t5x():
    decoding = pytest.importorskip("t5x.decoding", reason="T5X is not installed")
    for name in RECORDED:
        assert_as_recorded(decoding.temperature_sample, name)

    def get_defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert get_defaults(temperature_sample) == get_defaults(decoding.temperature_sample)
    seen = []
    temperature_sample(
        make_empty_inputs(), {}, lambda state: seen.append(type(state)) or make_constant_model(P)(state), EOS
    )
    assert seen == [decoding.DecodingState]


def test_guidance_by_hand():
    kl = 0.1 * math.log(0.1 / 0.4) + 0.6 * math.log(6) + 0.3 * math.log(0.3 / 0.5)
    tokens, scores, trace = kl_guided_sample(
        np.array([[0, 3, 0, 0, 0]] * 2), {}, from_context, EOS, num_decodes=2, topp=0.0, temperature=0.8,
        sigma=np.array([kl, kl / 2]), contexts=(np.log(P), np.log(Q)), return_trace=True,
    )  # fmt: skip
    np.testing.assert_allclose(trace.kl, np.broadcast_to([0, kl, kl, kl, kl], (2, 2, 5)), atol=1e-6)
    np.testing.assert_allclose(trace.temperature[:, :, 1], [[0.4, 0.4], [0.2, 0.2]], atol=1e-6)
    for row, temperature in enumerate([0.4, 0.2]):
        cooled = P.astype(float) ** (1 / temperature)
        expected = np.log((cooled / cooled.sum())[np.asarray(tokens[row, :, 1:])]).sum(-1)
        np.testing.assert_allclose(scores[row], expected, atol=1e-5)


def test_streams_may_differ_by_cache_alone_and_take_a_converter():
    *_, trace = kl_guided_sample(
        make_empty_inputs(), {"logits": np.log(P)[None]}, lambda state: (state.cache["logits"], state.cache), EOS,
        cache_without_source={"logits": np.log(Q)[None]}, converter=lambda kl, base, sigma: base + kl,
        return_trace=True,
    )  # fmt: skip
    np.testing.assert_allclose(trace.temperature, 1 + (P * np.log(P / Q)).sum(), atol=1e-6)


def test_each_stream_sees_its_own_prompt_and_the_shared_tokens():
    seen = []

    def step(state):
        jax.debug.callback(lambda *values: seen.append([np.asarray(v)[0].tolist() for v in values]),
                           state.cur_index, state.cur_token[:, 0], state.sequences)  # fmt: skip
        return make_constant_model(np.log(P))(state)

    kl_guided_sample(
        np.array([[0, 7, 8, 9, 0, 0]]), {}, step, EOS, temperature=0.0, initial_index=np.array([3]),
        max_decode_steps=2, cache_without_source={}, inputs_without_source=np.array([[0, 5]]),
        initial_index_without_source=np.array([1]),
    )  # fmt: skip
    jax.effects_barrier()
    assert sorted(seen) == [
        [1, 5, [0, 5, 0, 0, 0, 0]],
        [2, 2, [0, 5, 2, 0, 0, 0]],
        [3, 9, [0, 7, 8, 9, 0, 0]],
        [4, 2, [0, 7, 8, 9, 2, 0]],
    ]


def test_rows_with_their_own_temperature_sample_independently():
    tokens, _ = temperature_sample(
        make_empty_inputs(4, 20), {}, make_constant_model(np.log(Q)), EOS, temperature=np.ones(4), topk=0
    )
    assert len({tuple(row) for row in tokens[:, 0].tolist()}) == 4


def test_top_k_goes_with_top_p_and_a_traced_zero_is_off():
    def sample(topp):
        return temperature_sample(make_empty_inputs(1, 40), {}, make_constant_model(np.log(P)), EOS, topk=2, topp=topp)[
            0
        ]

    tokens = jax.jit(sample)(0.0)
    assert set(tokens.ravel().tolist()) == {2, 3}
    np.testing.assert_array_equal(tokens, sample(1.0))


def test_very_low_logits_at_a_low_temperature_give_the_best_token():
    logits = np.array([-1503.0, -1502.0, -1500.0, -1501.0], np.float32)
    tokens, _ = temperature_sample(
        make_empty_inputs(), {}, make_constant_model(logits), EOS, temperature=1.2e-4, topk=2
    )
    assert (tokens == 2).all()


def test_a_sample_with_nan_logits_ranks_last_and_spares_the_others():
    logits = np.stack([np.log(P), np.full(4, np.nan, np.float32)])
    tokens, scores = temperature_sample(make_empty_inputs(1, 3), {}, lambda state: (logits, {}), EOS, num_decodes=2)
    assert tokens.tolist() == [[[0, 0, 0], [2, 2, 2]]]
    assert scores.tolist() == [[-math.inf, 0]]


def test_zero_steps_sample_nothing():
    tokens, _ = temperature_sample(
        np.array([[0, 3, 0], [0, 0, 0]]), {}, make_constant_model(P), EOS, max_decode_steps=0
    )
    assert tokens[:, 0].tolist() == [[3, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma must be"),
        ({"sigma": math.nan}, "sigma must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": np.ones(3)}, "one per prompt"),
        ({"topp": 1.5}, "top_p must be"),
        ({"num_decodes": 0}, "num_decodes must be"),
        ({"max_decode_steps": 7}, "max_decode_steps must be"),
        ({"contexts": None}, "needs a second stream"),
        ({"contexts": P}, "must be a pair"),
        ({"inputs_without_source": make_empty_inputs()}, "go together"),
        ({"guide": "kll"}, "did you mean kl"),
        ({"alpah": 1}, "did you mean alpha"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(KltsError, match=message):
        kl_guided_sample(make_empty_inputs(), {}, from_context, EOS, **{"contexts": (P, Q), **options})


def test_a_guide_finds_the_source_in_the_encoder_inputs():
    def allow_source_tokens(seen, settings):
        return jnp.where(seen.marks.in_source, 0.0, -1e4), settings.temperature

    options = {"contexts": (np.log(P), np.log(Q)), "guide": allow_source_tokens}
    read = np.array([[2, 3, 1], [3, 2, 2]]), np.array([[3, 1], [2, 2]])
    tokens, _ = kl_guided_sample(np.zeros((2, 4), int), {}, from_context, EOS, encoder_inputs=read, **options)
    assert tokens[:, 0].tolist() == [[2] * 4, [3] * 4]


def test_a_forced_start_leaves_no_opening():
    def force_first_token(seen, settings):
        expected = jnp.arange(4) == jnp.where(seen.marks.is_opening, 3, 2)[:, None]
        return jnp.where(expected, 0.0, -1e4), settings.temperature

    options = {"contexts": (np.log(P), np.log(Q)), "guide": force_first_token}
    inputs, read = np.array([[0, 0, 0], [0, 2, 0]]), np.ones((2, 2), int)
    tokens, _ = kl_guided_sample(inputs, {}, from_context, EOS, encoder_inputs=(read, read), **options)
    assert tokens[:, 0].tolist() == [[3, 2, 2], [2, 2, 2]]


def sum_of_tokens(state):
    """Logits that depend on every token read so far and on its position. It indexes its cache like T5X."""
    index = state.cache["cache_index"]
    total = state.cache["total"] + state.cur_token[:, 0] * (index + 1)
    return compute_logits(total), {"total": total, "cache_index": index + 1}


def compute_logits(total):
    return 3 * jnp.sin(jnp.asarray(total)[..., None] * jnp.arange(1.0, 7.0)).at[..., :2].set(-9)


def compute_expected_kl(prompt, short_prompt, response):
    totals = [
        [np.dot([*p, *response[:n]], np.arange(1, len(p) + n + 1)) for n in range(len(response))]
        for p in (prompt, short_prompt)
    ]
    log_p, log_q = (jax.nn.log_softmax(compute_logits(total)) for total in totals)
    return (np.exp(log_p) * (log_p - log_q)).sum(-1)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("prompts", "short_prompts"),
    [([[0, 5, 4, 3]], [[0, 3]]), ([[0, 2]], [[0, 3, 4]]), ([[0, 5, 4, 3], [0, 2, 2]], [[0, 3], [0]])],
)
def test_each_stream_reads_its_own_prompt_into_a_fresh_cache(prompts, short_prompts, jit):
    def pad(rows):
        return np.array([row + [0] * (8 - len(row)) for row in rows])

    def sample(inputs, short_inputs):
        start = np.zeros(len(prompts), np.int32)
        cache = {"total": start, "cache_index": start if jit else np.int32(0)}
        return kl_guided_sample(
            inputs, cache, sum_of_tokens, EOS, num_decodes=2, initial_index=start, max_decode_steps=3, return_trace=True,
            cache_without_source=cache, inputs_without_source=short_inputs, initial_index_without_source=start,
        )  # fmt: skip

    tokens, _, trace = (jax.jit(sample) if jit else sample)(pad(prompts), pad(short_prompts))
    for row, (prompt, short_prompt) in enumerate(zip(prompts, short_prompts, strict=True)):
        span = slice(len(prompt) - 1, len(prompt) + 2)
        for decode in range(2):
            expected = compute_expected_kl(prompt, short_prompt, tokens[row, decode, span].tolist())
            np.testing.assert_allclose(trace.kl[row, decode, span], expected, atol=1e-4)


def sample_from(index, cache_index):
    cache = {"total": np.zeros(1, np.int32), "cache_index": np.array([cache_index])}
    return kl_guided_sample(
        np.array([[0, 5, 4, 0, 0]]), cache, sum_of_tokens, EOS, initial_index=index, cache_without_source=cache
    )


@pytest.mark.parametrize(("index", "message"), [(3, "points past the prompt"), (2, "already holds the token")])
def test_a_fully_prefilled_prompt_is_refused(index, message):
    with pytest.raises(KltsError, match=message):
        sample_from(np.array([index]), 3)


def test_a_traced_index_past_the_prompt_fails_the_sample():
    assert jax.jit(lambda index: sample_from(index, 3)[1])(np.array([3])).tolist() == [[-math.inf]]


def test_a_non_zero_start_token_adds_a_step_as_in_t5x():
    tokens, _ = temperature_sample(
        np.array([[3, 0, 0, 0, 0, 0, 0]]), {}, make_constant_model(np.log(P)), EOS, max_decode_steps=4
    )
    assert tokens.tolist() == [[[2] * 5 + [0] * 2]]
    assert "one more after any other" in temperature_sample.__doc__
    with contextlib.suppress(ImportError):
        from t5x import decoding

        arguments = jnp.array([[3, 0, 0, 0, 0, 0, 0]]), {}, make_constant_model(np.log(P)), EOS
        assert decoding.temperature_sample(*arguments, max_decode_steps=4)[0].tolist() == tokens.tolist()


def test_any_of_several_end_tokens_ends_a_sequence():
    tokens, _ = temperature_sample(make_empty_inputs(), {}, make_constant_model(np.log(P)), [3, 2])
    assert tokens.tolist() == [[[2, 0, 0, 0, 0, 0]]]


def test_top_p_is_refused_with_the_name_that_t5x_uses():
    with pytest.raises(KltsError, match="did you mean topp"):
        kl_guided_sample(make_empty_inputs(), {}, from_context, EOS, contexts=(P, Q), top_p=0.9)


def test_an_infinite_sigma_is_baseline_sampling_with_any_converter(t5):
    def halve(kl, base, sigma):
        return base / 2

    [sample] = t5.generate({"source": "s"}, converter=halve, sigma=math.inf, max_new_tokens=2)
    options = {"contexts": (np.log(P), np.log(Q)), "converter": halve, "return_trace": True}
    *_, trace = kl_guided_sample(make_empty_inputs(2, 1), {}, from_context, EOS, sigma=np.array([np.inf, 1]), **options)
    assert (sample.temperature, trace.temperature.ravel().tolist()) == ([1, 1], [1, 0.5])
