"""Splits text into sentences, and reduces a sentence to the terms that carry its content."""

import regex
import sentencex

from klts.text.word_splitting import split_words

Span = tuple[int, int]  # character offsets, as for a slice

_STEM_LENGTH = 5
_STOP_WORD_TEXT = """a about after all also am an and any are as at be because been before being both but by can could
d did do does each for from had has have he her here hers him his how i if in into is it its just ll m may me might more
most my no not of on one or other our out over re s she should so some such t than that the their them then there these
they this those to up us ve very was we were what when where which while who whom why will with would yes you your"""
STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())
_FINAL_PUNCTUATION = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"'*]*\Z")
# A leading or a trailing separator, or a parenthesis that is never closed and is no emoticon.
_DANGLING_PUNCTUATION = regex.compile(r"\A[,;:)]|[,:]\Z|(?<![:;-])\([^()\]]*\Z")
# A line break ends a sentence too, as in a list, unless the line was only wrapped.
_LINE = regex.compile(r"(?:[ \t]*(?:\d{1,2}[.)]|[-*•])[ \t]+)?((?:[^\n]|(?<=[\w,][ \r]{0,2})\n(?= *\p{Ll}))+)")


def split_sentences(text: str) -> list[Span]:
    """Returns the span of each sentence that has a word, without a list marker or the whitespace around it."""
    spans = []
    for line in _LINE.finditer(text):
        for boundary in sentencex.get_sentence_boundaries("en", line[1]):
            sentence = boundary["text"]
            start = line.start(1) + boundary["start_index"] + len(sentence) - len(sentence.lstrip())
            spans += [(start, start + len(sentence.strip()))] * bool(split_words(sentence))
    return spans


def list_sentence_words(text: str) -> list[list[str]]:
    return [split_words(text[start:end]) for start, end in split_sentences(text)]


def get_last_sentence(text: str) -> str:
    return next((text[start:end] for start, end in split_sentences(text)[-1:]), "")


def find_last_sentence_end(cut_off_text: str) -> int:
    """Returns the offset after the last sentence that has final punctuation and is followed by more text, or 0."""
    ends = [end for _, end in split_sentences(cut_off_text)[:-1]]
    return max((end for end in ends if _FINAL_PUNCTUATION.search(cut_off_text, 0, end)), default=0)


def is_fragment(text: str) -> bool:
    """Whether `text` starts or ends in the middle of a clause, by its punctuation."""
    return bool(_DANGLING_PUNCTUATION.search(text))


def get_content_words(text: str) -> list[str]:
    """Returns the words of `text` without English stop words."""
    return [word for word in split_words(text) if word not in STOP_WORDS]


def list_terms(text: str) -> list[str]:
    """Returns the content words, with each alphabetic one cut to a prefix, so that its inflections are equal."""
    return [word.removesuffix("s")[:_STEM_LENGTH] if word.isalpha() else word for word in get_content_words(text)]


def get_terms(text: str) -> set[str]:
    return set(list_terms(text))
