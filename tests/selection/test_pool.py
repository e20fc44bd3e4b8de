"""The selection policy, on written responses and a table of scores."""

import math
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

import klts
from klts.judging.relevance import is_duplicate
from klts.selection.pool import Candidate, CandidatePool

ANSWERS = ["Ferry leaves at seven daily.", "Seven is when our ferry sails.", "Catch that seven o'clock ferry to Vell."]


def get_attribution(text):
    return 0 if "invented" in text else 0.6 if "perhaps" in text else 1


def make_candidate(text, index, probability):
    """Its tokens are its words, with ids that no other candidate has."""
    tokens = [f" {word}" for word in text.split()]
    sample = types.SimpleNamespace(
        response=text,
        tokens=tokens,
        token_ids=[100 * index + position for position in range(len(tokens))],
        log_prob=[math.log(probability) - 3 * ("rare" in text)] * len(tokens),
        finish_reason="eos" if "." in text else "length",
    )
    return Candidate(sample, sample, first_defect_offset=(text + "Zed").index("Zed"))


def run_pool(texts, target_count=2, max_candidates=8, probability=0.5, question="When does it go?"):
    """A text with "invented" is unsupported, one with "rare" is unlikely, and one without a period is cut off."""
    pool = CandidatePool(klts.Setting(sigma=1), question, target_count, max_candidates)
    rounds, judged, plan = [], [], pool.plan_first_round()
    while plan:
        rounds.append(plan)
        pool.add([make_candidate(texts[min(i, len(texts) - 1)], i, probability) for i in plan.branches])
        while pending := pool.update_accepted():
            for candidate in pending:
                candidate.is_judged, candidate.attribution = True, get_attribution(candidate.sample.response)
            judged += pending
        plan = pool.plan_next_round()
    return pool.get_results(), rounds, judged


def summarize(rounds):
    return [(r.setting.sigma, r.setting.temperature, r.favors_source, len(r.branches)) for r in rounds]


def test_it_stops_and_judges_no_more_once_enough_are_accepted():
    results, rounds, judged = run_pool(["Our ferry leaves daily at seven.", "Vell's ferry sails at seven."] * 2)
    assert ([c.rejection for c in results], summarize(rounds), len(judged)) == ([None, None], [(1, 1, False, 4)], 2)


def test_repetition_raises_sigma_and_then_the_temperature():
    results, rounds, judged = run_pool(ANSWERS[:1], max_candidates=9)
    assert summarize(rounds) == [(1, 1, False, 4), (3, 1, False, 2), (3, 1.2, False, 2), (3, 1.2, False, 1)]
    assert ([c.rejection for c in results], len(judged)) == ([None, "duplicate"], 1)


def test_invention_lowers_sigma_and_then_the_temperature():
    results, rounds, _ = run_pool([f"An invented a{i} b{i}." for i in range(8)])
    assert summarize(rounds) == [(1, 1, False, 4), (0.5, 1, True, 2), (0.5, 0.8, True, 2)]
    assert [c.rejection for c in results] == ["unsupported"] * 2


@pytest.mark.parametrize(
    ("text", "rejection"),
    [
        ("A rare ferry, seven.", "unlikely"),
        ("Seven, for a ferry", "incomplete"),
        ("The ferry (at seven.", "incomplete"),
        (", a ferry at seven.", "incomplete"),
        ("1. ...", "incomplete"),
        ("Dogs bark.", "off_topic"),
        ("When does it go? Ferry leaves at seven.", "off_topic"),
    ],
)
def test_a_rejection_that_needs_no_judge(text, rejection):
    results, _, judged = run_pool([text, ANSWERS[0]], max_candidates=4)
    assert ([c.rejection for c in results], results[1].sample.response, len(judged)) == ([None, rejection], text, 1)


def test_a_weakly_supported_response_is_accepted_only_if_no_better_one_is_found():
    weak = "The ferry leaves at seven, perhaps."
    for texts, expected in [([weak] * 4 + ANSWERS[:1], ANSWERS[0]), ([weak], weak)]:
        [result] = run_pool(texts, target_count=1)[0]
        assert (result.sample.response, result.rejection) == (expected, None)


def test_a_weakly_supported_summary_is_rejected():
    results = run_pool([ANSWERS[2], "The ferry leaves at seven, perhaps."], question="")[0]
    assert [(c.attribution, c.rejection) for c in results] == [(1, None), (0.6, "unsupported")]


def test_a_much_shorter_response_is_accepted_only_if_no_fuller_one_is_found():
    full, short, other = "The Vell ferry leaves daily at seven from pier two.", "Seven, daily.", ANSWERS[2]
    for texts, expected in [([full, full, short, short, other], other), ([full, full, short], short)]:
        assert [(c.sample.response, c.rejection) for c in run_pool(texts)[0]] == [(full, None), (expected, None)]


def test_it_stops_once_the_model_has_no_likely_alternative():
    assert len(run_pool(ANSWERS[:1], probability=0.95)[1]) == 1


@pytest.mark.parametrize(
    ("text", "max_prefix_length"),
    [
        ("Ferry leaves at seven. It sails daily.", 6),
        ("Ferry leaves at invented. It sails daily.", 4),
        ("Ferry leaves Zed at seven.", 2),
        ("When does it go? At seven.", 0),
    ],
)
def test_no_branch_keeps_an_invention_or_an_echo(text, max_prefix_length):
    pool = CandidatePool(klts.Setting(sigma=1), "When does it go?", 10, 20)
    pool.add([candidate := make_candidate(text, 0, 0.5)])
    candidate.is_judged, candidate.attribution = True, get_attribution(text)
    pool.update_accepted()
    lengths = sorted(len(branch.prefix) for branch in pool.plan_next_round().branches.values())
    assert lengths == list(range(max_prefix_length + 1))


@given(
    st.lists(st.sampled_from([*ANSWERS, "An invented ferry.", "Seven", "", "1. ..."]), min_size=1),
    st.integers(1, 4),
    st.integers(4, 12),
)
def test_results_are_complete_and_accepted_ones_come_first(texts, target_count, max_candidates):
    results, rounds, _ = run_pool(texts, target_count, max_candidates)
    accepted = [c for c in results if c.rejection is None]
    assert len(set(results)) == target_count and results[: len(accepted)] == accepted
    assert sum(len(plan.branches) for plan in rounds) <= max_candidates
    for index, candidate in enumerate(accepted):
        assert candidate.attribution == 1 and not is_duplicate(candidate.words, [c.words for c in accepted[:index]])
