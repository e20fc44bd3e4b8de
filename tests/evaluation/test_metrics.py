import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate import bleu_score

import klts
from klts.evaluation import diversity
from klts.evaluation.calibration import calibrate_from_kl
from klts.text import word_overlap
from klts.text.word_splitting import split_words


def score_with_nltk(samples, i):
    smoothing = bleu_score.SmoothingFunction().method1
    return bleu_score.sentence_bleu(samples[:i] + samples[i + 1 :], samples[i], smoothing_function=smoothing)


@given(st.lists(st.lists(st.integers(0, 4), max_size=12), min_size=2, max_size=8))
def test_self_bleu_equals_nltk(samples):
    expected = np.mean([score_with_nltk(samples, i) for i in range(len(samples))])
    assert np.mean(list(diversity.compute_self_bleu4_scores(samples).values())) == pytest.approx(expected, abs=1e-9)


def test_beyond_a_thousand_samples_a_seeded_thousand_meet_all_the_others():
    samples = np.random.default_rng(0).integers(0, 12, (1200, 8)).tolist()
    scores = diversity.compute_self_bleu4_scores(samples)
    assert len(scores) == 1000 and scores.keys() != diversity.compute_self_bleu4_scores(samples, seed=1).keys()
    for i in list(scores)[::250]:
        assert scores[i] == pytest.approx(score_with_nltk(samples, i), abs=1e-9)


def test_var_rank_pools_all_tokens():
    samples = [{"source": "a", "response": "b", "rank": ranks} for ranks in ([0, 0, 0], [4])]
    assert klts.evaluate(samples, judge=lambda source, response: 1)["var_rank"] == 3


def test_overlap_by_hand():
    response, reference = split_words("The cat sat on the mat!"), split_words("on the mat, a cat sat")
    assert word_overlap.compute_rouge_l(response, reference) == 3 / 6
    assert word_overlap.compute_word_f1(response, reference) == 5 / 6
    assert word_overlap.count_copied_words(response, "A cat sat on the sofa. The cat sat.") == 4
    assert split_words("北京 is नमस्ते") == ["北", "京", "is", "नमस्ते"]


def test_a_summary_by_hand():
    samples = [
        {"source": "a b c d e", "response": "a b c d", "rank": [0, 0, 0], "reference": "a b"},
        {"source": "a b c d e", "response": "", "rank": [4], "reference": "a b"},
        {"source": "other", "response": "x y", "rank": [0, 2]},
    ]
    summary = klts.evaluate(samples, judge=lambda source, response: 0.9 if response in source else 0.3)
    expected = {"examples": 2, "samples": 3, "attribution": 0.4, "var_rank": np.var([0, 0, 0, 4, 0, 2])}
    expected |= {
        "off_top_share": 2 / 6,
        "length": 2,
        "copied_share": 4 / 6,
        "rouge_l": 1 / 3,
        "mean_temperature": None,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    # Two examples resample to one, the other, or both.
    assert summary["intervals"]["attribution"] == pytest.approx([0.3, 0.45])


def test_intervals_are_as_wide_as_theory_says_and_resample_examples_not_samples():
    scores = np.random.default_rng(0).random(200)
    samples = [{"source": f"s{i}", "response": str(score)} for i, score in enumerate(scores) for _ in range(3)]
    summary = klts.evaluate(samples, judge=lambda source, response: float(response))
    low, high = summary["intervals"]["attribution"]
    assert high - low == pytest.approx(2 * 1.96 * scores.std() / math.sqrt(200), rel=0.1)
    assert summary["var_rank"] is None


def test_calibration_by_hand():
    assert calibrate_from_kl(np.full(50, 0.4)).cautious_sigma == 0.4  # every token at half the temperature
    assert calibrate_from_kl(np.full(50, 0.4)).sigma == 0.68  # at two thirds: 0.4 / log2(1.5)
    assert calibrate_from_kl(np.array([0.002, 0.2, 0.2, 20])).histogram == [0, 1, 0, 0, 0, 2, 0, 0, 0, 1]
    assert [calibrate_from_kl(np.full(50, kl)).verdict for kl in (0.001, 0.4, 6)] == [
        "no_effect",
        "ok",
        "always_large",
    ]


def test_calibration_sees_that_empty_sources_change_nothing(t5):
    result = klts.calibrate(t5, [{"source": "", "query": "Why?"}], max_new_tokens=12)
    assert (result.verdict, result.sigma, result.median_kl) == ("no_effect", None, 0)


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        ("café à côté", "cafe\u0301 a\u0300 co\u0302te\u0301", 1),
        ("កា", "កី", 0),
        ("ကာ", "ကီ", 0),
        ("กิ", "กี", 0),
        ("ཀི", "ཀུ", 0),
    ],
)
def test_words_are_normalized_and_keep_their_combining_marks(response, reference, expected):
    summary = klts.evaluate([{"source": "s", "response": response, "reference": reference}], lambda source, response: 1)
    assert summary["f1"] == expected
