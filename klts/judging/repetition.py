"""Finds sentences that repeat their own words. A judge passes those, although most of them are garbled."""

import collections
import functools
import itertools

from klts.judging.claims import get_question
from klts.text.examples import Example
from klts.text.sentences import STOP_WORDS, list_sentence_words, list_terms, split_sentences
from klts.text.word_splitting import split_words

_MIN_REPEATED_SENTENCE_WORDS, _MIN_CONTAINED_SENTENCE_WORDS = 2, 5


def is_repetitive(example: Example, response: str) -> bool:
    """Whether a sentence is a part of another, or repeats a term that no sentence of the source repeats.

    An answer often names its subject twice, so there it takes a pair of terms, or a term twice in a row. In a language
    other than English, articles would count as terms, so only sentences are compared.
    """
    if _has_repeated_sentence(example.evidence_text, response):
        return True
    size, is_english = 2 if get_question(example) else 1, len(STOP_WORDS.intersection(split_words(response))) > 2
    return is_english and not _find_repeats(response, size) <= _find_repeats(example.evidence_text, size)


def _has_repeated_sentence(source: str, response: str) -> bool:
    """A sentence that `source` has as often, such as a step of a procedure, does not count."""
    sentences = [_join_words(w) for w in list_sentence_words(response) if len(w) >= _MIN_REPEATED_SENTENCE_WORDS]
    repeated = {
        sentence
        for sentence, other in itertools.permutations(sentences, 2)
        if sentence == other or (sentence in other and len(sentence.split()) >= _MIN_CONTAINED_SENTENCE_WORDS)
    }
    if not repeated:
        return False
    source_words, response_words = _join_words(split_words(source)), _join_words(split_words(response))
    return any(source_words.count(sentence) < response_words.count(sentence) for sentence in repeated)


def _join_words(words: list[str]) -> str:
    """Each word has its own two spaces, so that a substring is whole words, and adjacent matches do not overlap."""
    return "".join(f" {word} " for word in words)


@functools.lru_cache(maxsize=16)
def _find_repeats(text: str, size: int) -> set[tuple[str, ...]]:
    repeats = set()
    for start, end in split_sentences(text):
        terms = list_terms(text[start:end])
        counts = collections.Counter(zip(*(terms[i:] for i in range(size)), strict=False))
        repeats |= {ngram for ngram, count in counts.items() if count > 1}
        words = split_words(text[start:end])
        repeats |= {(a, b) for a, b in itertools.pairwise(words) if a == b and a.isalpha() and a not in STOP_WORDS}
    return repeats
