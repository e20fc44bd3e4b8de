"""Prefixes are prefilled once, within a call and across calls, on tiny models."""

import jax
import numpy as np
import oracle
import pytest
from scipy import special

import klts
from klts.engine.prefill_runner import PrefillRunner
from klts.request_builder import get_sample_specs

PREFIX, KEYWORDS = "Be brief, and use the notes. " * 20, {"min_new_tokens": 6, "max_new_tokens": 6, "sigma": 1.0}
LONG, SHORT = ({"prompt": f"{PREFIX}{'note ' * n}Why?", "prompt_without_source": f"{PREFIX}Why?"} for n in (110, 3))


@pytest.fixture
def token_counts(monkeypatch):
    """The length of each chunk that is prefilled."""
    prefill, counts = PrefillRunner._prefill, []

    def count_tokens(self, batch, past):
        counts.extend(len(chunk.token_ids) for chunk in batch.chunks)
        return prefill(self, batch, past)

    monkeypatch.setattr(PrefillRunner, "_prefill", count_tokens)
    return counts


@pytest.fixture
def gpt2(get_model_directory):
    return klts.Sampler.from_pretrained(get_model_directory("gpt2", False))


def assert_matches_forward_pass(sampler, sample):
    prompt = sampler.prompts(sample.example, **KEYWORDS)
    logits = oracle.forward(
        sampler.model, sampler.params, [prompt.ids, prompt.ids_without_source], [sample.token_ids] * 2
    )
    log_p, log_q = special.log_softmax(logits, -1)
    np.testing.assert_allclose(sample.log_prob, log_p[range(6), sample.token_ids], atol=1e-3)
    np.testing.assert_allclose(sample.kl, (np.exp(log_p) * (log_p - log_q)).sum(-1), atol=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_chunks_and_shared_prefixes_compute_what_the_forward_pass_does(family, get_sampler, token_counts):
    sampler = get_sampler(family)
    for sample in sampler.generate([LONG, SHORT], **KEYWORDS):
        assert_matches_forward_pass(sampler, sample)
    assert max(token_counts) == 512 and sum(token_counts) < 1400  # the distinct prompts have 2,317 tokens


def test_a_call_reuses_the_prefix_of_the_previous_one(gpt2, token_counts):
    gpt2.generate(LONG, **KEYWORDS)
    token_counts.clear()
    [sample] = gpt2.generate(SHORT, **KEYWORDS)
    assert 0 < sum(token_counts) < 64
    assert_matches_forward_pass(gpt2, sample)


def test_an_encoder_is_skipped_until_another_prompt_or_a_clear(t5, records, token_counts):
    chunk_counts, samples = [], []
    for record in [records[0], records[0], records[1], records[0], None, records[0]]:
        samples += t5.generate(record, **KEYWORDS) if record else t5.clear_prefix_cache() or []
        chunk_counts.append(len(token_counts))
    assert chunk_counts == [2, 2, 4, 6, 6, 8] and samples[0] == samples[1]


def test_new_weights_do_not_read_the_pages_of_old_ones(gpt2):
    gpt2.generate(SHORT, **KEYWORDS)
    gpt2.params = jax.tree.map(lambda weight: 1.5 * weight, gpt2.params)
    assert_matches_forward_pass(gpt2, gpt2.generate(SHORT, **KEYWORDS)[0])


def test_a_failed_prefill_is_not_reused(gpt2, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PrefillRunner, "_prefill", lambda *_: 1 / 0)
        gpt2.generate(SHORT, **KEYWORDS)
    assert_matches_forward_pass(gpt2, gpt2.generate(SHORT, **KEYWORDS)[0])


def test_a_call_during_a_stream_does_not_disturb_it(gpt2):
    gpt2.generate(SHORT, **KEYWORDS)
    stream = gpt2.stream(SHORT, **KEYWORDS)
    next(stream)
    for sample in [*gpt2.generate(LONG, **KEYWORDS), list(stream)[-1], *gpt2.generate(LONG, **KEYWORDS)]:
        assert_matches_forward_pass(gpt2, sample)


def test_an_engine_with_its_own_planner_keeps_no_prompt(gpt2, token_counts):
    """The server's is such an engine."""
    gpt2.generate(SHORT, **KEYWORDS)
    examples, specs = [(0, klts.Example.from_record(SHORT))], get_sample_specs({"sigma": 1.0}, 1, 1)
    with gpt2.create_engine(planner=gpt2.planner) as engine:
        for request_id in range(2):
            engine.add_request(
                request_id, gpt2.requests.build_requests(examples, specs, klts.Options(max_new_tokens=1))[0]
            )
            engine.step()
    assert token_counts.count(512) == 3
