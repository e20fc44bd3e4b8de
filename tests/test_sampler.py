import json
import math
import random
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from scipy import special

import klts
from klts.engine.model_runner import run_decode_loop

SHORT = {"max_new_tokens": 12, "sigma": 1.0}


def tokens(samples):
    return {(s.example.id, s.sample): s.token_ids for s in samples}


def test_samples_come_flat_and_in_input_order(t5, records):
    samples = t5.generate(records, num_samples=3, **SHORT)
    assert [(s.example.id, s.sample) for s in samples] == [(i, n) for i in range(12) for n in range(3)]
    assert len({tuple(s.token_ids) for s in samples}) == 36
    for sample in samples:
        lists = sample.token_ids, sample.tokens, sample.kl, sample.temperature, sample.rank, sample.log_prob
        assert len({len(values) for values in lists}) == 1


@pytest.mark.parametrize("family", ["t5-1.1", "gemma2"])
def test_a_sample_depends_on_neither_order_nor_batch_size_nor_neighbours(family, get_sampler, records):
    sampler, settings = (
        get_sampler(family),
        {"num_samples": 2, "sigma": 1.0, "stop": "e"},
    )  # lengths vary widely
    together = tokens(sampler.generate(records, **settings))
    assert len(set(map(len, together.values()))) > 3
    assert tokens(sampler.generate(random.Random(0).sample(records, 12), batch_size=3, **settings)) == together
    assert tokens(sampler.generate(records[5], **settings)).items() <= together.items()
    assert tokens(sampler.generate(records, seed=1, **settings)) != together


@pytest.mark.parametrize("family", ["t5-1.1", "gemma2"])
def test_refilled_slots_compute_what_the_full_forward_pass_does(family, get_sampler, records):
    sampler = get_sampler(family)
    samples = sampler.generate(records, batch_size=3, num_samples=2, sigma=1.0, stop="e")
    padded = [s.token_ids + [0] * (64 - len(s.token_ids)) for s in samples]
    prompts = [sampler.prompts(s.example).ids for s in samples]
    log_probs = special.log_softmax(oracle.forward(sampler.model, sampler.params, prompts, padded), -1)
    for sample, expected in zip(samples, log_probs, strict=True):
        np.testing.assert_allclose(sample.log_prob, expected[range(len(sample.rank)), sample.token_ids], atol=1e-3)


def test_new_values_do_not_recompile(t5, records):
    t5 = klts.Sampler.from_pretrained(t5.files.name)
    t5.generate(records[:2], **SHORT)
    before = run_decode_loop._cache_size()
    changes = [
        {"sigma": 0.1},
        {"temperature": 0},
        {"top_k": 5},
        {"top_p": 0.5},
        {"seed": 7},
        {"max_new_tokens": 20},
    ]
    for change in changes:
        t5.generate(records[:2], **SHORT | change)
    t5.generate([record | {"source": "Another length."} for record in records[:2]], **SHORT)
    assert run_decode_loop._cache_size() == before
    t5.generate(records[:2], **SHORT | {"guide": lambda inputs, settings: (inputs.log_p, settings.temperature)})
    assert run_decode_loop._cache_size() == before + 1


def test_baseline_reads_one_prompt_and_each_prompt_is_prefilled_once(t5, monkeypatch):
    lengths, read = [], type(t5.model).prefill
    monkeypatch.setattr(type(t5.model), "prefill", lambda *a: lengths.extend(filter(None, a[3].tolist())) or read(*a))
    examples = [{"prompt": "a" * n, "prompt_without_source": "bb"} for n in (5, 6, 7)]
    samples = t5.generate(examples, num_samples=20, sigma=math.inf, max_new_tokens=2)
    assert sorted(lengths) == [6, 7, 8]
    assert (samples[0].kl, samples[0].temperature) == ([None, None], [1, 1])
    lengths.clear()
    t5.clear_prefix_cache()
    t5.generate(examples, num_samples=20, sigma=1, max_new_tokens=2)
    assert sorted(lengths) == [3, 6, 7, 8]


@pytest.mark.parametrize("family", ["t5-1.1", "gpt2"])
def test_identical_prompts_have_no_kl(family, get_sampler):
    [sample] = get_sampler(family).generate({"source": "", "query": "Why?"}, sigma=1e-4, temperature=0.5)
    assert (set(sample.kl), set(sample.temperature)) == ({0}, {0.5})


def test_settings_per_example_and_per_sample(t5, records):
    def alone(i, **settings):
        return t5.generate(records[i], num_samples=2, max_new_tokens=12, **settings)

    mixed = t5.generate(
        records[:2], num_samples=2, max_new_tokens=12, sigma=[0.01, math.inf], top_k=np.array([0, 2, 0, 0])
    )
    expected = [alone(0, sigma=0.01)[0], alone(0, sigma=0.01, top_k=2)[1], *alone(1, sigma=math.inf)]
    assert tokens(mixed) == tokens(expected)
    assert [s.settings for s in mixed] == [s.settings for s in expected]


def test_a_guide_sees_the_past_of_its_own_sample_only(t5, records):
    def generate_among_four(seen, settings):
        return jnp.full_like(seen.log_p, -jnp.inf).at[:, 10:14].set(0), 1 + seen.mean_kl + seen.surprise

    for sample in t5.generate(records[:4], guide=generate_among_four, batch_size=2, max_new_tokens=12):
        drawn = np.arange(12)
        expected = 1 + np.cumsum(sample.kl) / (drawn + 1) + drawn * np.log(4)
        assert sample.temperature == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["t5-1.1", "llama3"])
def test_a_guide_sees_the_tokens_of_its_own_source(family, get_sampler):
    def allow_source_tokens(seen, settings):
        return jnp.where(seen.marks.in_source, 0.0, -1e4), settings.temperature

    sampler, sources = get_sampler(family), ["abcdefgh" * 9, "xya", "qa", "z"]
    examples = [{"prompt": f"{source} a?", "prompt_without_source": " a?"} for source in sources]
    samples = sampler.generate(
        examples, guide=allow_source_tokens, top_p=1, num_samples=5, batch_size=2, max_new_tokens=24
    )
    for i, source in enumerate(sources):
        drawn = {token for sample in samples[5 * i : 5 * i + 5] for token in sample.token_ids}
        assert drawn == set(sampler.tokenizer.encode(source, add_special_tokens=False))


def test_the_converter_can_be_replaced(t5, records):
    def step_down(kl, base, sigma):
        return jnp.where(kl > sigma, 0.25, base)

    [sample] = t5.generate(records[1], converter=step_down, sigma=1e-6, max_new_tokens=4)
    assert sample.temperature == [0.25] * 4
    assert sample.settings["guide"].startswith("kl:step_down@")


def test_any_end_token_stops_but_not_one_in_the_prompt(get_sampler):
    sampler = get_sampler("llama2", chat=True)
    example = {"source": "s", "query": "q"}
    assert tiny.END in sampler.prompts(example).ids
    samples = sampler.generate(example, num_samples=64, temperature=50, top_p=1, sigma=math.inf, max_new_tokens=64)
    ended = [s for s in samples if s.finish_reason == "eos"]
    assert {s.token_ids[-1] for s in ended} == {tiny.EOS, tiny.END}
    assert not any({tiny.EOS, tiny.END} & set(s.token_ids[:-1]) for s in samples)
    assert {len(s.token_ids) for s in samples if s not in ended} == {64}
    with_zero = next(s for s in samples if 0 in s.token_ids)
    assert "!" in with_zero.response  # id 0


def test_a_stop_string_ends_the_response_before_it(t5, records):
    free = t5.generate(records[:4], sigma=1.0)
    complete = next(s for s in free if sum(t.isalpha() and t.isascii() for t in s.tokens[3:]))
    at = next(i for i, t in enumerate(complete.tokens) if t.isalpha() and t.isascii() and len(t) == 1)
    [cut] = t5.generate(complete.example, sigma=1.0, stop=[complete.tokens[at]])
    assert (cut.finish_reason, cut.token_ids) == ("stop", complete.token_ids[: at + 1])
    assert cut.response == complete.response.partition(complete.tokens[at])[0].strip()


@pytest.mark.parametrize("family", ["t5-1.1", "gpt2"])
def test_streaming_grows_to_the_same_sample(family, get_sampler, records):
    sampler = get_sampler(family)
    drafts = list(sampler.stream(records[3], sigma=1.0, min_new_tokens=9))
    assert drafts[-1] == sampler.generate(records[3], sigma=1.0, min_new_tokens=9)[0]
    assert len(drafts) > 4 and [d.finish_reason is None for d in drafts] == [True] * (len(drafts) - 1) + [False]
    assert all(drafts[-1].response.startswith(draft.response) for draft in drafts)


def test_a_nan_fails_one_sample_and_spares_those_that_follow_in_its_slot(tmp_path, t5):
    bad = t5.tokenizer.encode("~")[0]

    def return_nan(tensors):
        tensors["shared.weight"][bad] = np.nan

    sampler = klts.Sampler.from_pretrained(tiny.write("t5-1.1", tmp_path, edit=return_nan))
    examples = [{"id": 0, "source": "the longest goes first ~"}, {"id": 1, "source": "clean"}]
    failed, spared = sampler.generate(examples, batch_size=1, **SHORT)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert spared.token_ids == t5.generate(examples[1], **SHORT)[0].token_ids


def test_records_are_strict_json_and_lose_no_input_field(t5):
    [sample] = t5.generate({"source": "s", "response": "theirs", "note": [1]}, sigma=math.inf, max_new_tokens=1)
    sample.kl[0] = math.inf
    record = json.loads(json.dumps(sample.record(), allow_nan=False))
    assert (record["original_response"], record["note"], record["settings"]["sigma"]) == (
        "theirs",
        [1],
        "inf",
    )
    assert record["kl"][0] > 1e38


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sigma": 0}, "sigma must be greater than 0"),
        ({"sigma": [1, 2, 3]}, "sigma has 3 values"),
        ({"topp": 0.5}, "did you mean top_p"),
        ({"num_samples": 10**9}, "num_samples must be an integer from 1 to 10,000"),
        ({"min_new_tokens": 99}, "exceeds max_new_tokens"),
        ({"stop": ""}, "stop must be"),
        ({"template": "sumary"}, "did you mean summary"),
        ({"max_new_tokens": 5000}, "has 1280 positions"),
    ],
)
def test_bad_keywords(keywords, message, get_sampler):
    with pytest.raises(klts.KltsError, match=message):
        get_sampler("gpt2").generate([{"source": "s"}], **keywords)


def test_no_examples_give_no_samples(t5):
    assert t5.generate([]) == []


def test_importing_the_public_names_loads_nothing_heavy():
    heavy = "{'tensorflow', 'seqio', 't5x', 'torch', 'matplotlib'}"
    code = f"import sys; from klts import *; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
