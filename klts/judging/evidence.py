"""Retrieves the sentences of a source that bear on a claim, by their shared terms."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from klts.text.sentences import get_terms, split_sentences
from klts.text.word_splitting import split_words

MAX_EVIDENCE_CHARACTERS = 900  # about 200 tokens; a whole article gains little AUC for twice the time
_SENTENCE_PART = re.compile(r"\S.{0,498}\S(?!\S)|\S{1,500}", re.DOTALL)  # splits text that has no punctuation
_COVERED_TERM_WEIGHT = 0.25  # of a term that an earlier sentence of the evidence has, or only the claim's context
_MAX_CITED_SENTENCES = 4
_MIN_CITATION_GAIN = 0.08  # the fraction of a claim's term weight that each further cited sentence must add


class SourceSentence(NamedTuple):
    passage_index: int
    start: int  # character offsets in the passage's text
    end: int
    text: str
    terms: set[str]


class SourceIndex:
    """The sentences of `passages`, each of which is a title and a text."""

    def __init__(self, passages: tuple[tuple[str, str], ...]) -> None:
        self._titles = [title for title, _ in passages]
        self._sentences = [
            SourceSentence(index, *part.span(), part[0], get_terms(f"{title} {part[0]}"))
            for index, (title, text) in enumerate(passages)
            for span in split_sentences(text)
            for part in _SENTENCE_PART.finditer(text, *span)
        ]
        counts = collections.Counter(term for sentence in self._sentences for term in sentence.terms)
        self.term_weights = {term: math.log(1 + len(self._sentences) / count) for term, count in counts.items()}
        self._normalized = {_normalize(sentence.text) for sentence in self._sentences}

    def has_sentence(self, text: str) -> bool:
        """Whether `text` is a whole sentence of the source, apart from letter case, spaces and a final period."""
        return _normalize(text) in self._normalized

    def has_neighbours(self, first: str, second: str) -> bool:
        """Whether the source has these two case-folded words with at most one between them."""
        return (first, second) in self._word_pairs or (second, first) in self._word_pairs

    @functools.cached_property
    def _word_pairs(self) -> set[tuple[str, str]]:
        texts = map(split_words, [*self._titles, *(sentence.text for sentence in self._sentences)])
        return {pair for words in texts for gap in (1, 2) for pair in zip(words, words[gap:], strict=False)}

    def select_evidence(self, claim: str, context: str = "") -> str:
        """Returns up to `MAX_EVIDENCE_CHARACTERS` of sentences, in source order.

        Each next sentence is the one that adds most of the claim's terms, so distant passages can be combined.
        """
        uncovered, terms = get_terms(claim), get_terms(f"{context} {claim}")
        remaining, selected, character_count = list(self._sentences), [], 0
        while remaining:
            gains = [
                self._sum_weights(s.terms & uncovered) + _COVERED_TERM_WEIGHT * self._sum_weights(s.terms & terms)
                for s in remaining
            ]
            sentence = remaining.pop(gains.index(max(gains)))
            if (character_count := character_count + len(sentence.text)) > MAX_EVIDENCE_CHARACTERS:
                break
            selected.append(sentence)
            uncovered -= sentence.terms
        parts, titles = [], dict(enumerate(self._titles))
        for sentence in sorted(selected):
            title = titles.pop(sentence.passage_index, "")
            parts.append(f"{title}: {sentence.text}" if title else sentence.text)
        return " ".join(parts)

    def find_span(self, claim: str, context: str = "") -> tuple[int, int, int] | None:
        """Returns the passage index and the offsets of the shortest run of sentences that has most of `claim`."""
        terms, context_terms = get_terms(claim), get_terms(context)
        total = self._sum_weights(terms) or self._sum_weights(terms := context_terms)

        def score_run(run: list[SourceSentence]) -> tuple[float, bool, float]:
            run_terms = set().union(*(sentence.terms for sentence in run))
            coverage = self._sum_weights(run_terms & terms) / total - _MIN_CITATION_GAIN * len(run)
            return coverage, _normalize(claim) in _normalize(run[0].text), self._sum_weights(run_terms & context_terms)

        run = max(self._iter_runs(), key=score_run) if total else None
        return (run[0].passage_index, run[0].start, run[-1].end) if run else None

    def _iter_runs(self) -> Iterator[list[SourceSentence]]:
        for start, first in enumerate(self._sentences):
            run = [s for s in self._sentences[start : start + _MAX_CITED_SENTENCES] if s[0] == first.passage_index]
            yield from (run[: count + 1] for count in range(len(run)))

    def _sum_weights(self, terms: set[str]) -> float:
        # `fsum` is exact, so the sum does not depend on the set's order, which differs between processes.
        return math.fsum(self.term_weights.get(term, 0) for term in terms)


get_source_index = functools.lru_cache(maxsize=64)(SourceIndex)


def _normalize(text: str) -> str:
    return "".join(text.casefold().split()).removesuffix(".")
