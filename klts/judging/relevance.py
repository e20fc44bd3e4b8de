"""Whether responses answer their question and differ from each other, without a reference or a model.

The samples of a prompt estimate the model's answer, so one that shares few terms with the others is off topic.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from klts.text.sentences import get_terms, list_sentence_words
from klts.text.word_overlap import compute_word_f1
from klts.text.word_splitting import split_words

DUPLICATE_F1 = 0.8
_MIN_AGREEMENT = 0.4  # as a fraction of the highest among the responses
_MIN_ECHO_CHARACTERS = 12  # a shorter sentence may be a greeting
_MIN_QUESTION_COVERAGE = 0.5  # a response with this fraction of the question's terms needs no agreement
# A logistic regression for "shares terms with the reference" gave these weights, relative to that of agreement.
_LENGTH_WEIGHT, _QUESTION_WEIGHT, _MAX_REWARDED_TERMS = 0.4, 0.15, 12


class Relevance(NamedTuple):
    is_on_topic: bool
    priority: float  # orders responses; it prefers a full answer to a phrase


def assess_relevance(question: str, responses: Sequence[str]) -> list[Relevance]:
    """`responses` are all samples of one prompt, with any repetitions."""
    question_terms, terms = get_terms(question), [get_terms(response) for response in responses]
    coverages = [len(own & question_terms) / max(len(question_terms), 1) for own in terms]
    echoes = [_is_echo(question, text, coverage) for text, coverage in zip(responses, coverages, strict=True)]
    # Echoes would agree with each other.
    agreements = _compute_agreements([set() if echoed else own for own, echoed in zip(terms, echoes, strict=True)])
    results, min_agreement = [], _MIN_AGREEMENT * max(agreements, default=0)
    for own, coverage, echoed, agreement in zip(terms, coverages, echoes, agreements, strict=True):
        is_on_topic = not echoed and (agreement >= min_agreement or coverage >= _MIN_QUESTION_COVERAGE)
        length = math.log(min(max(len(own), 1), _MAX_REWARDED_TERMS))
        results.append(Relevance(is_on_topic, agreement + _LENGTH_WEIGHT * length + _QUESTION_WEIGHT * coverage))
    return results


def is_duplicate(words: list[str], others: Sequence[list[str]]) -> bool:
    return any(words == other or compute_word_f1(words, other) >= DUPLICATE_F1 for other in others)


def _compute_agreements(terms: list[set[str]]) -> list[float]:
    """Returns each set's mean Dice coefficient with the others. Grouping them by size makes the time linear."""
    counts_by_size: dict[int, collections.Counter] = collections.defaultdict(collections.Counter)
    for own in filter(None, terms):
        counts_by_size[len(own)].update(own)
    sums = [
        sum(2 * sum(counts[term] for term in own) / (len(own) + size) for size, counts in counts_by_size.items())
        for own in terms
    ]
    return [max(total - 1, 0) / max(len(terms) - 1, 1) for total in sums]  # without the set itself


def _is_echo(question: str, response: str, coverage: float) -> bool:
    """Whether `response` is `question`, asks it again, or starts with one of its sentences.

    `coverage` is the fraction of the question's terms that `response` has.
    """
    asks_again = response.rstrip().endswith("?") and coverage >= _MIN_QUESTION_COVERAGE
    first = next(iter(list_sentence_words(response)), [])
    has_sentence = len("".join(first)) >= _MIN_ECHO_CHARACTERS and first in list_sentence_words(question)
    return asks_again or has_sentence or split_words(response) == split_words(question)
