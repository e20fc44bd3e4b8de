"""The number of an example's responses that a person could use."""

from collections.abc import Sequence
from typing import NamedTuple

from klts.judging.claims import get_question
from klts.judging.relevance import assess_relevance, is_duplicate
from klts.judging.verdicts import SUPPORT_THRESHOLD
from klts.text.examples import Example
from klts.text.sentences import get_content_words
from klts.text.word_overlap import compute_word_f1
from klts.text.word_splitting import split_words

MIN_REFERENCE_F1 = 0.2  # over content words


class ScoredResponse(NamedTuple):
    """What `count_usable` needs of a sample. It holds no source, so that a large file's fit in memory."""

    text: str
    question: str
    is_supported: bool  # and not rejected by selection
    matches_reference: bool | None  # None without a reference

    @classmethod
    def create(cls, example: Example, attribution: float) -> "ScoredResponse":
        text, words = example.extra["response"], get_content_words(example.extra["response"])
        overlaps = [compute_word_f1(words, get_content_words(reference)) for reference in example.references]
        is_supported = attribution >= SUPPORT_THRESHOLD and example.extra.get("accepted") is not False
        return cls(text, get_question(example), is_supported, max(overlaps) >= MIN_REFERENCE_F1 if overlaps else None)


def count_usable(responses: Sequence[ScoredResponse]) -> int:
    """Counts those of one example that are supported, on topic, and unlike each earlier usable one."""
    on_topic = [response.matches_reference for response in responses]
    if None in on_topic:
        on_topic = [r.is_on_topic for r in assess_relevance(responses[0].question, [r.text for r in responses])]
    usable: list[list[str]] = []
    for response, is_on_topic in zip(responses, on_topic, strict=True):
        if response.is_supported and is_on_topic and not is_duplicate(words := split_words(response.text), usable):
            usable.append(words)
    return len(usable)
