"""Drafts by hand, and that they change no sample."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

from klts.decoding.guides import GUIDES
from klts.decoding.loop import create_loop_state
from klts.decoding.speculation import START_MARKER_ID, look_up_draft, propose_draft
from klts.engine.cost_model import CostModel
from klts.engine.model_runner import ModelRunner


@pytest.mark.parametrize(
    ("corpus", "responses", "expected"),
    [
        ([5, 6, 7, 8, 9, 6, 3, 4], [[5, 6]], [[7, 8, 9]]),  # the longest match
        ([6, 7, 8, 9, 6, 3, 4, 5], [[1, 6]], [[3, 4, 5]]),  # the last of equal ones
        ([9, 9, 9], [[1, 2, 3, 4, 1]], [[2, 3, 4]]),  # the response itself
        ([9, 9, 9], [[1, 2, 3, 4], [1]], [None, [2, 3, 4]]),  # a sample that is ahead
        ([9, START_MARKER_ID, 4, 5, 6, 9], [[]], [[4, 5, 6]]),  # the start of an earlier response
        ([1, 2, -1, -1], [[1]], [[2, 0, 0]]),  # padding gives a valid token
    ],
)
def test_drafts_by_hand(corpus, responses, expected):
    padded = jnp.array([response + [-1] * (8 - len(response)) for response in responses])
    drafts = look_up_draft(jnp.array([corpus]), padded, jnp.array(list(map(len, responses))), 3)[0].tolist()
    assert [draft if row else None for draft, row in zip(drafts, expected, strict=True)] == expected


# A match of 2 tokens gives a hit rate of 4/16.25 and 1.322 expected tokens, and one of 3 gives 9/21.25 and 1.679.
@pytest.mark.parametrize(
    ("responses", "finished", "cost_ratio", "expected"),
    [
        ([[9, 1, 2]], [False], 1.31, True),
        ([[9, 1, 2]], [False], 1.33, False),
        ([[1, 2, 3]], [False], 1.67, True),
        ([[1, 2, 3]], [False], 1.69, False),
        ([[1, 2, 3], [7, 8, 9]], [False, False], 1.33, True),  # the mean of 1.679 and 1
        ([[1, 2, 3], [7, 8, 9]], [False, False], 1.35, False),
        ([[1, 2, 3], [7, 8, 9]], [False, True], 1.5, True),
        ([[7, 8, 9]], [False], 1.1, True),  # at a negligible cost, even with no match
    ],
)
def test_a_draft_is_worthwhile_if_its_expected_tokens_exceed_its_cost(responses, finished, cost_ratio, expected):
    state = create_loop_state(jnp.array([[*response, -1] for response in responses]), None, None, None)
    state = state._replace(index=state.index + 3, finished=jnp.array(finished))
    assert propose_draft(jnp.array([[1, 2, 3, 4, 5, 6]]), 3, cost_ratio, state).is_worthwhile == expected


def read_history(inputs, settings):
    return inputs.log_p, 0.3 / (1 + inputs.surprise + inputs.mean_kl) + 0.01 * inputs.drawn


def assert_speculation_changes_nothing(sampler, monkeypatch, length=30, cost_ratio=1.0, **keywords):
    """Each sample has its own seeded settings. At low temperatures a random model repeats itself."""
    rng, decode, call_counts = np.random.default_rng(0), ModelRunner._decode, []
    # With the shapes of test_against_transformers.py, so that its compiled programs are reused.
    records, keywords = oracle.RECORDS, oracle.REPLAY | keywords | {"max_new_tokens": length}
    keywords |= {"temperature": [0.0, 0.02, *rng.uniform(0.1, 0.6, 2)], "sigma": rng.uniform(0.1, 2, 4)}

    def decode_one_step(self, batch, max_steps, min_free_slots):
        call_counts[-1] += len(outputs := decode(self, batch, 1, min_free_slots))
        return outputs

    monkeypatch.setattr(ModelRunner, "_decode", decode_one_step)
    monkeypatch.setattr(
        CostModel, "estimate_draft_cost_ratio", lambda _, shape, __: cost_ratio ** bool(shape.draft_length)
    )
    plain, drafted = (
        call_counts.append(0) or sampler.generate(records, speculative_tokens=n, **keywords) for n in (0, 3)
    )
    for expected, actual in zip(plain, drafted, strict=True):
        for name in ("token_ids", "rank", "response", "finish_reason"):
            assert getattr(actual, name) == getattr(expected, name)
        for name in ("kl", "temperature", "log_prob"):
            np.testing.assert_allclose(*(np.array(getattr(s, name), float) for s in (actual, expected)), atol=2e-4)
    assert call_counts[1] < call_counts[0]  # some drafts were accepted
    return call_counts[1]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_family(family, get_sampler, monkeypatch):
    assert_speculation_changes_nothing(get_sampler(family), monkeypatch)


@pytest.mark.parametrize("guide", [*list(GUIDES)[1:], read_history])
def test_every_guide(guide, t5, monkeypatch):
    assert_speculation_changes_nothing(t5, monkeypatch, guide=guide, min_new_tokens=5)


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_steps_with_and_without_a_draft_alternate(family, get_sampler):
    step_counts = []
    for cost_ratio in (1.0, 1.8):
        with pytest.MonkeyPatch.context() as patch:
            step_counts.append(assert_speculation_changes_nothing(get_sampler(family), patch, cost_ratio=cost_ratio))
    assert step_counts[0] < step_counts[1]


def test_a_cache_that_grows(get_sampler, monkeypatch):
    assert_speculation_changes_nothing(get_sampler("gemma2"), monkeypatch, length=70, min_new_tokens=70)


def test_stop_strings_and_streaming(t5, records):
    keywords = {"temperature": 0.05, "num_samples": 2, "max_new_tokens": 30}
    keywords["stop"] = t5.generate(records[1], **keywords)[0].response[-2:]
    expected = t5.generate(records[1], speculative_tokens=0, **keywords)
    actual = {sample.sample: sample for sample in t5.stream(records[1], speculative_tokens=3, **keywords)}
    assert expected[0].finish_reason == "stop"
    assert [(s.token_ids, s.response) for s in actual.values()] == [(s.token_ids, s.response) for s in expected]
