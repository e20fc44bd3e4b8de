"""What a response shares with its source and with a reference, word by word."""

import collections
import functools

from klts.text.word_splitting import split_words

COPIED_NGRAM_SIZE = 4


def count_copied_words(response: list[str], source: str) -> int:
    """How many words lie in a run of four or more that the source has too."""
    ngrams = _get_source_ngrams(source)
    starts = [i for i, run in enumerate(_list_ngrams(response)) if run in ngrams]
    return len({start + i for start in starts for i in range(COPIED_NGRAM_SIZE)})


def compute_rouge_l(response: list[str], reference: list[str]) -> float:
    """The F1 of the longest common subsequence, without stemming."""
    longest = [0] * (len(reference) + 1)
    for word in response:
        above = longest.copy()
        for i, other in enumerate(reference):
            longest[i + 1] = above[i] + 1 if word == other else max(above[i + 1], longest[i])
    return _compute_f1(longest[-1], response, reference)


def compute_word_f1(response: list[str], reference: list[str]) -> float:
    """The F1 of the shared words, in any order."""
    return _compute_f1((collections.Counter(response) & collections.Counter(reference)).total(), response, reference)


def _compute_f1(shared: int, response: list[str], reference: list[str]) -> float:
    return 2 * shared / (len(response) + len(reference)) if shared else 0.0


def _list_ngrams(text: list[str]) -> list[tuple[str, ...]]:
    return list(zip(*(text[i:] for i in range(COPIED_NGRAM_SIZE)), strict=False))


@functools.lru_cache(maxsize=4)  # the samples of one source come one after another
def _get_source_ngrams(source: str) -> frozenset[tuple[str, ...]]:
    return frozenset(_list_ngrams(split_words(source)))
