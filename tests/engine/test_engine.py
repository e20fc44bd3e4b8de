"""Requests that join and leave a running engine, on tiny models."""

import jax
import numpy as np
import oracle
import pytest
from scipy import special

import klts
from klts.layers.kv_cache import KVCache
from klts.request_builder import get_sample_specs


def build_request(sampler, record, **options):
    specs = get_sample_specs({"sigma": 1.0}, 1, 1)
    return sampler.requests.build_requests([(0, klts.Example.from_record(record))], specs, klts.Options(**options))[0]


@pytest.mark.parametrize("family", ["t5-1.1", "gemma2"])
def test_requests_that_join_and_leave_change_no_sample(family, get_sampler, records):
    sampler, options = get_sampler(family), {"min_new_tokens": 90, "max_new_tokens": 90}
    records = [records[0], records[1] | {"source": "long " * 120}, records[2]]
    requests = [build_request(sampler, record, **options) for record in records]
    with sampler.create_engine(draft_length=0) as engine:
        for request_id, request in enumerate(requests):
            engine.add_request(request_id, request)
            engine.step()
        engine.abort(1)
        while engine.has_unfinished_requests:
            engine.step()
    expected = [sample.token_ids for sample in sampler.generate(records, sigma=1.0, **options)]
    first, aborted, last = (request[0].token_ids for request in requests)
    assert [first, last] == expected[::2] and 0 < len(aborted) < 90 and aborted == expected[1][: len(aborted)]


@pytest.mark.parametrize("family", ["t5-1.1", "gemma2"])
def test_a_cache_that_grows_computes_what_the_forward_pass_does(family, get_sampler, records):
    sampler = get_sampler(family)
    [sample] = sampler.generate(records[3], min_new_tokens=70, max_new_tokens=70)
    logits = oracle.forward(sampler.model, sampler.params, [sampler.prompts(records[3]).ids], [sample.token_ids])[0]
    np.testing.assert_allclose(sample.log_prob, special.log_softmax(logits, -1)[range(70), sample.token_ids], atol=1e-3)


def test_rows_are_written_at_their_own_indices():
    old, new = (
        KVCache(np.zeros((1, 4, 1, 5)), np.zeros((1, 4, 5, 1))),
        KVCache(np.ones((1, 4, 1, 2)), np.ones((1, 4, 2, 1))),
    )
    cache = jax.jit(KVCache.update)(old, new, np.array([[0, 3]]))  # two key heads of two samples
    assert cache.keys[0, :, 0].tolist() == cache.values[0, :, :, 0].tolist() == [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]] * 2


def test_the_smallest_budget_gives_the_same_samples(t5, records):
    sampler = klts.Sampler.from_pretrained(t5.files.name, kv_cache_bytes=0)
    actual, expected = (s.generate(records[:3], max_new_tokens=12) for s in (sampler, t5))
    assert [sample.token_ids for sample in actual] == [sample.token_ids for sample in expected]


def test_a_wide_stream_is_not_held_back(t5, records):
    assert (
        len(
            next(
                t5.stream(records[0], num_samples=64, speculative_tokens=0, min_new_tokens=16, max_new_tokens=16)
            ).token_ids
        )
        == 2
    )


def test_concurrent_batches_give_the_tokens_of_one(get_sampler, records):
    sampler, keywords = get_sampler("t5"), {"num_samples": 16, "max_new_tokens": 12}
    concurrent, single = (sampler.generate(records[:5], **keywords, batch_size=size) for size in (None, 4))
    assert [sample.token_ids for sample in concurrent] == [sample.token_ids for sample in single]
