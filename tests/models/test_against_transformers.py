"""Every family, against figures that scripts/record_transformers.py took from transformers."""

import numpy as np
import oracle
import pytest
import tiny

MODELS = [*tiny.CONFIGS, *(pytest.param(name, marks=pytest.mark.hub) for name in oracle.REAL_MODELS)]


@pytest.fixture(scope="module", params=MODELS)
def case(request, get_sampler, get_hub_sampler):
    name = request.param
    with np.load(oracle.RECORDING) as recorded:
        sampler = get_sampler(name) if name in tiny.CONFIGS else get_hub_sampler(name)
        return name, sampler, recorded[f"{name}:logits"], recorded[f"{name}:replay"]


def test_logits_match_ragged_and_alone(case):
    name, sampler, expected, _ = case
    vocab = sampler.model.vocab_size
    prompts, continuations = oracle.token_cases(vocab, oracle.LONGEST.get(name, oracle.LONG))
    for rows in [slice(None), slice(1, 2)]:
        logits = oracle.forward(sampler.model, sampler.params, prompts[rows], continuations[rows])
        np.testing.assert_allclose(logits[..., oracle.kept_columns(vocab)], expected[rows], atol=1e-3, rtol=0)


def test_samples_replay_with_the_same_kl_temperature_and_ranks(case):
    _, sampler, _, expected = case
    samples = sampler.generate(oracle.RECORDS, **oracle.REPLAY, speculative_tokens=0)
    fields = ("token_ids", "kl", "temperature", "rank", "log_prob")
    actual = np.column_stack([np.concatenate([getattr(s, name) for s in samples]) for name in fields])
    np.testing.assert_allclose(actual, expected, atol=5e-3, rtol=0)
