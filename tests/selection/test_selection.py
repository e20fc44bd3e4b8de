"""`select` and `cite` through Python and the command line."""

import json
import zlib

import numpy as np
import oracle
import pytest
from scipy import special

import klts
from klts.decoding.sampling import TokenStats
from klts.defaults import SELECTION_DEFAULTS
from klts.engine.engine import Engine
from klts.engine.prefill_runner import PrefillRunner
from klts.selection.selector import Selector
from klts.storage.journal import Journal

# A tiny model seldom samples its end token, so stop strings end its responses.
KEYWORDS = {"select": True, "num_samples": 2, "max_candidates": 8, "max_new_tokens": 12, "stop": list("aeiou12")}
FERRY = [
    {"id": "kb-1", "title": "Pets", "text": "Dogs and cats travel on deck 5 for a fee of 18 euros per crossing."},
    {"id": "kb-2", "title": "Times", "text": "The ferry to Vell leaves daily at 7:40. The crossing takes 3 hours."},
]


def judge_by_checksum(source, response):
    return zlib.crc32(response.encode()) % 100 / 120


def summarize(samples):
    return [(s.example.id, s.sample, s.token_ids, s.accepted, s.rejection, s.candidate) for s in samples]


@pytest.mark.parametrize("family", ["t5-1.1", "llama3"])
def test_later_candidates_branch_from_earlier_ones_with_the_true_token_statistics(family, get_sampler, records):
    sampler, keywords = get_sampler(family), KEYWORDS | {"num_samples": 4, "max_candidates": 12, "stop": ["e"]}
    drawn, add_request = [], Engine.add_request
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "add_request", lambda *a, **k: drawn.extend(a[2]) or add_request(*a, **k))
        samples = sampler.generate(records[3], judge=judge_by_checksum, speculative_tokens=3, **keywords)
    assert [s.sample for s in samples] == [0, 1, 2, 3] and len(drawn) == 12 and any(s.branch.prefix for s in drawn)
    ordinary_keywords = {"num_samples": 4, "max_new_tokens": 12, "stop": ["e"]} | SELECTION_DEFAULTS
    assert [s.token_ids for s in drawn[:4]] == [s.token_ids for s in sampler.generate(records[3], **ordinary_keywords)]
    for index, sequence in enumerate(drawn[4:], 4):
        assert tuple(sequence.token_ids[: len(sequence.branch.prefix)]) == sequence.branch.prefix
        assert sequence.token_ids not in [earlier.token_ids for earlier in drawn[:index]]
    assert {s.source_bias for s in drawn} == ({0} if sampler.model.is_encoder_decoder else {0, 2})

    prompt = sampler.prompts(records[3])
    for sample in samples:
        assert sample.attribution == judge_by_checksum("", sample.response) * bool(sample.response)
        assert sample.attribution >= 0.5 or not sample.accepted
        assert sample.candidate["prefix_tokens"] == len(drawn[sample.candidate["index"]].branch.prefix)
    last, streams = drawn[-1], [prompt.ids, prompt.ids_without_source]
    log_p, log_q = special.log_softmax(oracle.forward(sampler.model, sampler.params, streams, [last.token_ids] * 2), -1)
    stats = TokenStats(*last.token_stats)
    assert stats.kl == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(-1), abs=1e-4)
    assert stats.log_prob == pytest.approx(log_p[np.arange(len(log_p)), last.token_ids], abs=1e-4)


def test_results_do_not_depend_on_other_records_and_each_prompt_is_prefilled_once(t5, records, monkeypatch):
    prefill, prompts = PrefillRunner._prefill, []
    monkeypatch.setattr(
        PrefillRunner, "_prefill", lambda self, b, past: prompts.extend(b.chunks) or prefill(self, b, past)
    )
    together = t5.generate(records[:4], judge=judge_by_checksum, **KEYWORDS)
    assert len(prompts) == len(set(prompts)) == 8
    alone = [s for record in records[:4] for s in t5.generate(record, judge=judge_by_checksum, **KEYWORDS)]
    assert summarize(together) == summarize(alone)


def test_a_run_resumes_from_its_file_and_its_journal(run, t5, records, write_records, tmp_path, monkeypatch):
    output, put = tmp_path / "out.jsonl", Journal.put
    command = ["generate", write_records(records[:4]), "--model", t5.files.directory, "--select", "--cite"]
    command += ["--judge", "operator:ne", "--num-samples", 2, "--max-new-tokens", 12, "--stop", "e", "--output", output]

    def read_output():
        names = ("id", "sample", "response", "accepted", "sentences")
        return [[json.loads(line)[name] for name in names] for line in output.read_text().splitlines()]

    def put_and_interrupt(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", put_and_interrupt)
        assert [run(*command)[0] for _ in range(4)] == [130] * 4
        assert run(*command)[0] == 0  # each interrupted run stored one record
    expected = read_output()
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:3]))
    assert (run(*command)[0], read_output(), len(expected)) == (0, expected, 8)
    assert "max_candidates was 16" in run(*command, "--max-candidates", 5)[2]


def test_a_cut_off_candidate_keeps_its_whole_sentences(t5):
    text, tokenizer = "Ab cd. Ef gh. Ij", t5.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)

    def force_text(inputs, settings):
        import jax.numpy as jnp

        is_next = jnp.arange(inputs.log_p.shape[1]) == jnp.array(ids)[inputs.drawn % len(ids), None]
        return jnp.where(is_next, 0.0, -1e4), settings.temperature

    [sample] = t5.generate(
        {"source": "A."}, guide=force_text, select=True, judge="operator:ne", max_new_tokens=len(ids)
    )
    assert (sample.response, "".join(sample.tokens).strip()) == ("Ab cd. Ef gh.",) * 2
    assert (sample.finish_reason, sample.accepted, len(sample.kl)) == ("stop", True, len(sample.token_ids))


def build_candidate(sampler, token_ids, finish_reason):
    examples, specs = [(0, klts.Example(source="A."))], [(klts.Setting(), 0)]
    [[sequence]] = sampler.requests.build_requests(examples, lambda _: specs, klts.Options())
    sequence.token_ids, sequence.finish_reason = token_ids, finish_reason
    sequence.token_stats = np.zeros((len(TokenStats._fields), len(token_ids)))
    with sampler.create_engine() as engine:
        return Selector(engine, None)._build_candidate(sequence)


def test_a_shortened_candidate_keeps_all_its_tokens_for_the_prefix_tree(t5):
    token_ids = t5.tokenizer.encode("Ab cd. Ef", add_special_tokens=False)
    candidate = build_candidate(t5, token_ids, "length")
    assert (candidate.sample.response, candidate.drawn_sample.token_ids) == ("Ab cd.", token_ids)


def test_a_candidate_with_an_unknown_token_is_incomplete_and_branches_before_it(t5, monkeypatch):
    clean_ids, damaged_ids = (t5.tokenizer.encode(text, add_special_tokens=False) for text in ("ab cde.", "ab cd~e."))
    [unknown_id] = set(damaged_ids) - set(clean_ids)
    monkeypatch.setattr(t5.tokenizer, "unknown_token_id", unknown_id)
    clean, damaged = (build_candidate(t5, [*ids, t5.end_ids[0]], "eos") for ids in (clean_ids, damaged_ids))
    assert (clean.is_complete, damaged.is_complete, damaged.first_defect_offset) == (True, False, len("ab cd"))


def test_input_fields_are_renamed_only_when_an_option_adds_their_name(t5):
    record = {"source": "A fact.", "accepted": "mine", "sentences": 3}
    [cited] = t5.generate(record, cite=True, judge="operator:ne", max_new_tokens=4)
    assert (cited.record()["accepted"], cited.record()["original_sentences"], cited.accepted) == ("mine", 3, None)
    assert "attribution" not in t5.generate(record, max_new_tokens=4)[0].record()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_candidates": 4}, "needs select"),
        ({"judge": "operator:ne"}, "needs select or cite"),
        ({"select": "yes"}, "True or False"),
        ({"select": True, "num_samples": 4, "max_candidates": 3}, "less than num_samples"),
        ({"select": True, "num_samples": 2, "sigma": [1, 2]}, "one setting for each example"),
    ],
)
def test_invalid_options(keywords, message, t5):
    with pytest.raises(klts.KltsError, match=message):
        t5.generate({"source": "A fact."}, **keywords)


def test_the_page_shows_the_verdict_and_the_cited_text_as_text(t5):
    [sample] = t5.generate(
        {"source": [{"id": "<b>", "text": "A <i>fact</i>."}]},
        judge="operator:ne",
        **KEYWORDS | {"num_samples": 1, "cite": True},
    )
    sample.sentences[:] = [
        {"start": 0, "end": 1, "attribution": 0.9, "citation": {"passage": 0, "id": "<b>", "start": 2, "end": 13}}
    ]
    page = sample._repr_html_()
    assert "[1] &lt;b&gt; “&lt;i&gt;fact&lt;/i&gt;” (attribution 0.90)" in page
    assert "<sup>[1]</sup>" in page and "accepted" in page


def test_evaluate_cites(run, write_records, tmp_path):
    record = {"source": FERRY, "response": "The crossing takes 3 hours."}
    command = ["evaluate", write_records([record]), "--judge", "operator:contains", "--output", tmp_path / "out.jsonl"]
    assert [run(*command, "--cite")[0] for _ in range(2)] == [0, 0]
    sentences = json.loads((tmp_path / "out.jsonl").read_text())["sentences"]
    assert sentences[0]["citation"] == {"passage": 1, "id": "kb-2", "start": 40, "end": 67}
    assert klts.evaluate([record], "operator:contains", cite=True)["sentences"] == [sentences]
    assert "cite was True" in run(*command)[2]


@pytest.mark.hub
def test_no_answer_is_accepted_where_the_source_has_none(get_hub_sampler):
    sampler = get_hub_sampler("google/flan-t5-base")
    examples = [{"source": FERRY, "query": q} for q in ("When does the ferry to Vell leave?", "How much is the wifi?")]
    samples = sampler.generate(examples, select=True, cite=True, max_new_tokens=32)
    assert [sample.accepted for sample in samples] == [True, False]
    assert "7:40" in samples[0].response and samples[0].sentences[0]["citation"]["id"] == "kb-2"
