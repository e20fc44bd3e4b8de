import json

import numpy as np
import oracle
import pytest
from scipy import special

from klts import Example, KltsError
from klts.engine.prefill_runner import PrefillRunner
from klts.judging.model_judge import JUDGE_PROMPTS, ModelJudge, find_judge
from klts.judging.verdicts import Response, ResponseScorer


def score_pairs(pairs, judge):
    return ResponseScorer(judge).score_responses([Response(Example(source=source), text) for source, text in pairs])


def test_equal_pairs_are_judged_once_and_empty_responses_never():
    seen = []
    scores = score_pairs([("s", "a"), ("s", " "), ("s", "a"), ("t", "a")], lambda *pair: seen.append(pair) or 0.5)
    assert (scores, seen) == ([0.5, 0, 0.5, 0.5], [("s", "a"), ("t", "a")])


@pytest.mark.parametrize("score", [1.5, float("nan")])
def test_a_judge_must_give_a_probability(score):
    with pytest.raises(KltsError, match="not a probability"):
        score_pairs([("s", "r")], lambda source, response: score)


def test_a_judge_by_import_path():
    assert score_pairs([("a b", "b"), ("a b", "c")], find_judge("operator:contains")) == [1, 0]


def test_the_true_format_scores_one_against_zero(t5):
    encode = t5.tokenizer.encode
    logits = oracle.forward(t5.model, t5.params, [encode("premise: A b. hypothesis: C d.")], [[0]])[0, 0]
    expected = special.softmax(logits[[encode("1")[0], encode("0")[0]]])[0]
    assert ModelJudge(t5, "true")("A b.", "C d.") == pytest.approx(expected, abs=1e-5)


@pytest.mark.hub
def test_flan_finds_support_at_both_ends_of_a_long_source(get_hub_sampler):
    source = "Ann Berg is the captain. " + "The weather stayed mild all week. " * 99 + "The ferry to Vell leaves at 7."
    supported = "The captain is Ann Berg. The ferry leaves at 7."
    texts = [supported, supported.replace("7", "9"), supported.replace("Ann", "Eva"), f"{supported} Romans built it."]
    scores = score_pairs([(source, text) for text in texts], ModelJudge(get_hub_sampler("google/flan-t5-small")))
    assert [score > 0.5 for score in scores] == [True, False, False, False]


@pytest.mark.hub
def test_text_that_the_judge_cannot_read_gets_no_score(run, write_records, tmp_path):
    texts = ["渡轮早上七点出发。", "The ferry leaves at seven."]
    file = write_records({"source": text, "response": text} for text in texts)
    _, output, message = run("evaluate", file, "--judge", "google/flan-t5-small", "--output", tmp_path / "out.jsonl")
    unreadable, readable = (
        json.loads(line)["attribution"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    )
    assert (unreadable, json.loads(output)["attribution"], json.loads(output)["unscored"]) == (None, readable, 1)
    assert "multilingual model as --judge" in message


def test_a_chat_judge_gives_the_models_probability_and_reads_a_premise_once(get_sampler, monkeypatch):
    sampler, prefill, token_counts = get_sampler("llama3", chat=True), PrefillRunner._prefill, []
    monkeypatch.setattr(
        PrefillRunner,
        "_prefill",
        lambda self, b, past: token_counts.extend(len(c.token_ids) for c in b.chunks) or prefill(self, b, past),
    )
    pairs = [("The ferry leaves at 7:40. " * 16, claim) for claim in ("It leaves.", "No ferry runs.", "At 9.")]
    for pair, score in zip(pairs, ModelJudge(sampler).score_all(pairs), strict=True):
        ids = sampler.tokenizer.encode(
            f"<start>user: {JUDGE_PROMPTS['chat'].text.format(pair[0].strip(), pair[1])}<end>assistant: ", False
        )
        weights = np.exp(
            oracle.forward(sampler.model, sampler.params, [ids], [[0]])[0, 0, sampler.tokenizer.encode("YyNn", False)]
        )
        assert score == pytest.approx(weights[:2].sum() / weights.sum(), abs=1e-4)
    assert sum(token_counts) < 2 * len(ids)
